// Runs a kernel's grid, and is the library's interface to native.py.
#include <immintrin.h>

#include <algorithm>
#include <numeric>
#include <random>

#include "tests/mock_device/interpreter/decoder/program.h"
#include "tests/mock_device/interpreter/machine/descriptor.h"
#include "tests/mock_device/interpreter/machine/fault.h"

namespace opkiln::interpreter {

struct Launch {
  Allocation image;  // The code object, laid out as a loader would.
  const Descriptor* descriptor;
  Allocation arguments;
  uint32_t blocks, threads;
  uint64_t seed;
  bool allows_unwritten_lds;
  GlobalMemory::Finder find;
  uint64_t* executions;  // A counter for each of the program's instructions.
  Counts counts;
};

namespace {

// A wave that goes this long without a barrier is taken to be in an endless loop.
constexpr uint64_t kMostInstructions = 1 << 28;

// torch may have told the host to flush subnormals.
class DefaultHostMode {
 public:
  DefaultHostMode() { _mm_setcsr(_MM_MASK_MASK); }
  ~DefaultHostMode() { _mm_setcsr(saved_); }

 private:
  const uint32_t saved_ = _mm_getcsr();
};

void execute(const Instruction& instruction, Wave& wave) {
  if (instruction.vgprs > wave.vgprs || instruction.agprs > wave.agprs) {
    fail("the descriptor allocates only ", wave.vgprs, " VGPRs and ", wave.agprs, " AGPRs");
  }
  if (wave.waits.has_pending_registers()) {
    for (const Registers registers : instruction.used) wave.waits.check(registers);
  }
  wave.pc += instruction.bytes;
  instruction.execute(wave);
}

void run_to_barrier(const Program& program, Launch& launch, Wave& wave) {
  const Instruction* instruction = &program.at(wave.pc - launch.image.address);
  try {
    wave.state = Wave::kRunning;
    for (uint64_t count = 0; wave.state == Wave::kRunning; ++count) {
      if (count == kMostInstructions) fail("a wave has run ", count, " instructions without end");
      instruction = &program.after(*instruction, wave.pc - launch.image.address);
      ++launch.executions[instruction - program.instructions().data()];
      ++launch.counts.by_class[instruction->kind];
      execute(*instruction, wave);
    }
  } catch (const Fault& fault) {
    fail(fault.what(), ", in `", instruction->text, "` at ", std::hex, instruction->address);
  }
}

std::vector<uint32_t> shuffled(uint32_t count, std::mt19937_64& random) {
  std::vector<uint32_t> order(count);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::shuffle(order, random);
  return order;
}

// Each wave in turn runs all the way to the next barrier, so that a missing one shows.
void run_block(const Program& program, Launch& launch, GlobalMemory& global, uint32_t block,
               std::mt19937_64& random) {
  Lds lds(launch.descriptor->lds_bytes, launch.allows_unwritten_lds);
  std::vector<Wave> waves;
  waves.reserve(launch.threads / program.target.lanes + 1);
  for (uint32_t first = 0; first < launch.threads; first += program.target.lanes) {
    const WavePlace place = {launch.arguments.address, block, first, launch.threads};
    waves.push_back(
        start_wave(program.target, *launch.descriptor, place, global, lds, launch.counts));
  }
  launch.counts.waves += waves.size();

  const auto has_ended = [](const Wave& wave) { return wave.state == Wave::kEnded; };
  while (!std::ranges::all_of(waves, has_ended)) {
    for (const uint32_t index : shuffled(waves.size(), random)) {
      try {
        if (!has_ended(waves[index])) run_to_barrier(program, launch, waves[index]);
      } catch (const Fault& fault) {
        fail(fault.what(), ", in wave ", index, " of block ", block);
      }
    }
  }
}

}  // namespace

#define EXPORT extern "C" __attribute__((visibility("default")))

EXPORT const char* opkiln_decode(const char* architecture, uint32_t lanes, const char* listing,
                                 Program** program) {
  *program = new Program({architecture, lanes}, listing);
  return (*program)->undecoded.c_str();
}

EXPORT uint64_t opkiln_size(const Program* program) { return program->instructions().size(); }

EXPORT void opkiln_free(Program* program) { delete program; }

// Returns the fault, or null. The text lasts until this thread's next call.
EXPORT const char* opkiln_run(const Program* program, Launch* launch) {
  thread_local std::string message;
  try {
    const DefaultHostMode mode;
    GlobalMemory global({launch->image, launch->arguments}, launch->find);
    std::mt19937_64 random(launch->seed);
    for (const uint32_t block : shuffled(launch->blocks, random)) {
      run_block(*program, *launch, global, block, random);
    }
    return nullptr;
  } catch (const std::exception& error) {
    return (message = error.what()).c_str();
  }
}

}  // namespace opkiln::interpreter
