// The arguments of the kernels in ragged.cu. In a ragged batch, the new tokens of several sequences
// lie one after another, as the rows of one matrix.
#pragma once

#include "kernels/rows/arguments.h"

namespace opkiln::ragged {

// The words of a row of `Batch::sequences`.
enum : uint32_t { kFirstRow, kNewTokens, kCachedTokens, kWordsInSequence = 4 };

// A batch, as FastGen describes it in device memory. Its tensors may have rows to spare.
struct Batch {
  const uint32_t* counts;  // The tokens, and then the sequences.
  const uint32_t* sequences;
  const uint32_t* sequence_of_token;
  const uint64_t* page_lists;  // For each sequence, the address of the list of its pages.
  uint32_t most_sequences;
};

struct Embed {
  rows::Grid grid;  // A row is a token.
  Batch batch;
  const void* ids;
  uint32_t ids_are_wide;  // They are int64, and not int32.
  rows::Operand words, positions, output;
  uint32_t word_count, position_count, position_offset;
};

struct LastRows {
  rows::Grid grid;  // A row is a sequence.
  Batch batch;
  rows::Operand input, output;
  uint32_t input_rows;
};

struct Append {
  rows::Grid grid;  // A row is a token, and each 8 of its columns stand for one job on a head.
  Batch batch;
  rows::Operand query, key, value;
  rows::Operand cache;  // [pages * page_size * 2, key heads * size]: keys and values alternate.
  uint32_t pages, page_size;
  uint32_t heads, key_heads, size;  // `heads` counts the queries' heads that rotate.
  uint32_t jobs_in_head;
  const float* frequencies;
  uint32_t pairs;   // The first 2 * pairs columns of a head rotate.
  float magnitude;  // It multiplies the cosines and the sines.
};

// A run is some neighbouring tokens of one sequence. Each of the four inputs has a word for each.
struct ListPages {
  rows::Grid grid;  // A row is a run.
  const uint32_t *first_rows, *token_counts, *first_positions;
  const uint32_t* page_lists;  // An address is two words, and may be aligned to only one.
  uint32_t stride, page_lists_stride;
  uint32_t page_size, table_width;
  uint32_t *table, *offsets, *lengths;
};

}  // namespace opkiln::ragged
