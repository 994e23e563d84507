// The life of a wgmma, with the fragment layouts of NVIDIA's PTX manual.
//
// Hardware may read the operands and write the sums at any time from the issue to the finish. So
// this multiplies at the commit, hands over the sums at the finish, and fails if anything that the
// wgmma owns has changed in between. A finish waits until no other warp can go on, which gives the
// others every chance to overwrite an operand.
#include <algorithm>
#include <bit>
#include <cstring>
#include <deque>
#include <format>
#include <list>
#include <tuple>
#include <utility>

#include "kernels/portable/warpgroup/mock_interface.h"
#include "tests/mock_device/executor/block.h"
#include "tests/mock_device/executor/holds.h"
#include "tests/mock_device/executor/wave.h"
#include "tests/mock_device/executor/wgmma_operands.h"

namespace opkiln::mock {
namespace {

using namespace wgmma;

constexpr uint32_t kWarpsInGroup = 4;

// It is a signalling NaN, so any arithmetic on it changes its bits.
constexpr uint32_t kPoison = 0x7fa0dead;

// The sums of a chain of wgmmas, while the lanes' registers hold poison.
class Sums {
 public:
  explicit Sums(uint32_t count) : columns(count), registers_(kWarpSize * per_lane()) {}

  std::vector<Column> columns;
  uint64_t last_group = 0;

  bool are(uint32_t lane, const Wgmma& wgmma) const {
    return wgmma.columns == columns.size() &&
           std::equal(wgmma.sums, wgmma.sums + per_lane(), &registers_[lane * per_lane()]);
  }

  void take(uint32_t lane, float* const* registers) {
    std::copy_n(registers, per_lane(), &registers_[lane * per_lane()]);
    for_each(lane, [](float& held, float& own) {
      held = std::exchange(own, std::bit_cast<float>(kPoison));
    });
  }

  // Returns whether the registers were left alone.
  bool give_back() {
    uint32_t changes = 0;
    for (uint32_t lane = 0; lane < kWarpSize; ++lane) {
      for_each(lane, [&](float& held, float& own) {
        changes |= std::bit_cast<uint32_t>(std::exchange(own, held)) ^ kPoison;
      });
    }
    return changes == 0;
  }

 private:
  size_t per_lane() const { return columns.size() / 2; }

  // Of each eight columns a lane has two neighbours, first in its upper row and then in its lower.
  void for_each(uint32_t lane, auto visit) {
    float* const* own = &registers_[lane * per_lane()];
    for (size_t n = lane % 4 * 2, end = columns.size(); n < end; n += 8, own += 4) {
#pragma unroll
      for (uint32_t i = 0; i < 4; ++i)
        visit(columns[n + i % 2].rows[lane / 4 + i / 2 * 8], *own[i]);
    }
  }

  std::vector<float*> registers_;
};

// Returns the operands that all lanes must agree on.
auto form_of(const Wgmma& it) {
  return std::tuple(it.is_bfloat16, it.accumulates, it.transposes_a, it.transposes_b, it.columns,
                    it.a_registers == nullptr, it.a, it.b);
}

struct Product {
  Wgmma form;  // Its pointers are stale.
  Sums* sums;
  bool begins_chain;
  const uint32_t* a_registers[kWarpSize][4];
  Chunk a[kRows * kDepth / 8];
  std::vector<Chunk> b;

  Product(const Wgmma& wgmma, Sums* sums, bool begins_chain)
      : form(wgmma), sums(sums), begins_chain(begins_chain) {}

  Lines b_lines() const { return {form.b, form.transposes_b, 0, form.columns}; }

  // A lane's registers are pairs along k: of its upper row, of its lower, and then both 8 further.
  void read_a(uint32_t warp, Chunk* to) const {
    if (form.a_registers == nullptr) {
      return Lines{form.a, form.transposes_a, warp % kWarpsInGroup * kRows, kRows}.read(to);
    }
    for (uint32_t lane = 0; lane < kWarpSize; ++lane) {
      for (uint32_t i = 0; i < 4; ++i) {
        Chunk& chunk = to[(lane / 4 + i % 2 * 8) * 2 + i / 2];
        std::memcpy(&chunk.elements[lane % 4 * 2], a_registers[lane][i], 4);
      }
    }
  }

  void run(uint32_t warp) {
    read_a(warp, a);
    b.resize(b_lines().chunks());
    b_lines().read(b.data());
    if (!form.accumulates) std::ranges::fill(sums->columns, Column{});
    multiply_add(form.is_bfloat16, {a, form.transposes_a}, {b.data(), form.transposes_b},
                 sums->columns);
  }

  // Returns the name of an operand that has changed since run(), or null.
  const char* changed_operand(uint32_t warp) const {
    Chunk now[kMostColumns * kDepth / 8];
    read_a(warp, now);
    if (std::memcmp(now, a, sizeof(a))) return form.a_registers ? "A in registers" : "shared A";
    b_lines().read(now);
    return std::memcmp(now, b.data(), b.size() * sizeof(Chunk)) ? "shared B" : nullptr;
  }
};

struct Warp {
  struct Lane {
    uint32_t issued = 0;  // Its wgmmas since the last commit.
    bool is_fenced = false;
  } lanes[kWarpSize];

  std::list<Sums> chains;
  std::vector<Product> uncommitted;
  std::deque<std::vector<Product>> groups;  // Those in flight, from the oldest on.
  uint64_t finished_groups = 0, products = 0;

  // The first lane to issue a wgmma lists it, and the others add their registers. So the lanes need
  // not meet until the commit.
  void issue(uint32_t lane, const Wgmma& wgmma) {
    if (lanes[lane].issued == uncommitted.size()) list(lane, wgmma);
    Product& product = uncommitted[lanes[lane].issued++];
    if (form_of(product.form) != form_of(wgmma)) fail("a wgmma's lanes have diverged");
    if (!lanes[lane].is_fenced && (product.begins_chain || wgmma.a_registers)) {
      fail("a wgmma reads registers with no begin_products() before it");
    }
    if (product.begins_chain) {
      product.sums->take(lane, wgmma.sums);
    } else if (!product.sums->are(lane, wgmma)) {
      fail("a wgmma's lanes have diverged");
    }
    if (wgmma.a_registers) std::copy_n(wgmma.a_registers, 4, product.a_registers[lane]);
  }

  void list(uint32_t lane, const Wgmma& wgmma) {
    if (wgmma.columns % 8 || wgmma.columns > kMostColumns) fail("no wgmma has that width");
    auto sums = std::ranges::find_if(chains, [&](const Sums& it) { return it.are(lane, wgmma); });
    const bool begins_chain = sums == chains.end();
    if (begins_chain) sums = chains.emplace(sums, wgmma.columns);
    sums->last_group = finished_groups + groups.size();
    uncommitted.emplace_back(wgmma, &*sums, begins_chain);
    ++products;
  }

  void commit(uint32_t warp) {
    for (Lane& lane : lanes) {
      if (std::exchange(lane, {}).issued != uncommitted.size()) fail("a wgmma lacks some lanes");
    }
    for (Product& product : uncommitted) product.run(warp);
    groups.push_back(std::exchange(uncommitted, {}));
  }

  void finish(uint32_t warp, uint32_t latest) {
    const auto report = [&](const char* what) {
      fail(std::format("a wgmma's {} changed before warp {} had waited for it", what, warp));
    };
    for (; groups.size() > latest; groups.pop_front(), ++finished_groups) {
      for (const Product& product : groups.front()) {
        if (const char* operand = product.changed_operand(warp)) report(operand);
      }
    }
    for (Sums& sums : chains) {
      if (sums.last_group < finished_groups && !sums.give_back()) report("sums");
    }
    chains.remove_if([&](const Sums& sums) { return sums.last_group < finished_groups; });
  }
};

struct Warps : BlockState {
  Warp each[kMostWarps];

  void check_at_end() const override {
    for (uint32_t warp = 0; warp < kMostWarps; ++warp) {
      if (!each[warp].chains.empty())
        fail(std::format("warp {} ended with a wgmma in flight", warp));
      if (each[warp].products != each[warp - warp % kWarpsInGroup].products) {
        fail(std::format("warp {} did not issue the same wgmmas as its warpgroup", warp));
      }
    }
  }
};

Warp& state_of(uint32_t warp) { return of_block<Warps>().each[warp]; }

void commit(std::span<void* const> lanes) {
  const uint32_t warp = common_operands<uint32_t>(lanes);
  state_of(warp).commit(warp);
}

void finish(std::span<void* const> lanes) {
  const auto [warp, latest] = common_operands<std::pair<uint32_t, uint32_t>>(lanes);
  const auto hand_over = [warp, latest] {
    state_of(warp).finish(warp, latest);
    return true;
  };
  hold_wave(warp, {hand_over, /*describe=*/nullptr, /*ends_last=*/true});
}

}  // namespace

void begin_products() {
  state_of(current_warp()).lanes[current_thread % kWarpSize].is_fenced = true;
}

void start_product(const Wgmma& wgmma) {
  state_of(current_warp()).issue(current_thread % kWarpSize, wgmma);
}

void commit_products() {
  uint32_t warp = current_warp();
  run_with_wave(commit, &warp);
}

void finish_products_but(uint32_t latest) {
  std::pair operands(current_warp(), latest);
  run_with_wave(finish, &operands);
}

}  // namespace opkiln::mock
