// The instructions that move values between lanes, as AMD's ISA documents define them.
#include <utility>

#include "tests/mock_device/interpreter/decoder/table.h"
#include "tests/mock_device/interpreter/machine/fault.h"

namespace opkiln::interpreter {
namespace {

// Gives each active lane `value_for(lane)`. The result may be a source too, so all read first.
template <typename Function>
void gather(Wave& wave, const Operand& result, Function value_for) {
  uint32_t values[kMaxLanes];
  wave.for_active_lanes([&](uint32_t lane) { values[lane] = value_for(lane); });
  uint32_t* const to = wave.vector(result.registers.first);
  wave.for_active_lanes([=, &values](uint32_t lane) { to[lane] = values[lane]; });
}

// Each lane names its source in bytes. An inactive source gives zero. It goes through the LDS's
// crossbar and counts as an LDS instruction, but touches no memory.
Action backward_permute(Syntax& syntax) {
  const Operand result = syntax.loaded_operand(), address = syntax.operand(),
                data = syntax.operand();
  const uint32_t offset = syntax.number("offset");
  // On RDNA it stays within 32 lanes, whatever the size of the wave.
  const uint32_t within = syntax.target.generation >= 10 ? 31 : 63;
  return [=](Wave& wave) {
    wave.waits.issue(kDsCnt, {result.registers});
    const uint32_t* const addresses = wave.vector(address.registers.first);
    const uint32_t* const values = wave.vector(data.registers.first);
    gather(wave, result, [=, exec = wave.exec()](uint32_t lane) {
      const uint32_t source = (lane & ~within) | ((addresses[lane] + offset) / 4 & within);
      return values[source] & -uint32_t(exec >> source & 1);
    });
  };
}

// Each hex digit of two SGPRs names the source of one lane in a row of 16: in the same row, or in
// its neighbour. `op_sel` says what a lane whose source is inactive does: with the first bit it
// reads the source anyway, with only the second it reads zero, and otherwise it keeps its value.
Definition permute_in_rows(bool crosses_rows) {
  return {kValu, [=](Syntax& syntax) {
            const Operand result = syntax.operand(), data = syntax.operand();
            const Operand low = syntax.operand(), high = syntax.operand();
            const uint32_t options = syntax.bits("op_sel");
            return [=](Wave& wave) {
              const uint64_t digits = uint32_t(low.uniform(wave)) | high.uniform(wave) << 32;
              gather(wave, result, [&, exec = wave.exec()](uint32_t lane) {
                const uint32_t row = lane / 16 ^ crosses_rows;
                const uint32_t source = 16 * row + (digits >> lane % 16 * 4 & 15);
                if ((exec >> source | options) & 1) return data.in_lane(wave, source);
                return options & 2 ? 0 : result.in_lane(wave, lane);
              });
            };
          }};
}

// The first register's odd runs of `run` lanes change places with the second's even ones.
Definition swap_runs(uint32_t run) {
  return {kValu, [=](Syntax& syntax) {
            const Operand first = syntax.operand(), second = syntax.operand();
            // These two only concern inactive lanes.
            syntax.modifier("fi");
            syntax.modifier("bound_ctrl");
            return [=](Wave& wave) {
              if (wave.exec() != wave.all_lanes()) fail("a swap of lanes needs every lane active");
              uint32_t* const odd = wave.vector(first.registers.first) + run;
              uint32_t* const even = wave.vector(second.registers.first);
              for (uint32_t lane = 0; lane < wave.lanes; ++lane) {
                if (!(lane & run)) std::swap(odd[lane], even[lane]);
              }
            };
          }};
}

Action swap_registers(Syntax& syntax) {
  const Operand first = syntax.operand(), second = syntax.operand();
  return [=](Wave& wave) {
    uint32_t *const a = wave.vector(first.registers.first), *const b =
                                                                wave.vector(second.registers.first);
    wave.for_active_lanes([=](uint32_t lane) { std::swap(a[lane], b[lane]); });
  };
}

// Adds how many of the lanes before this one have their bits set, in 32 bits of a mask.
Definition count_earlier_lanes(uint32_t first_lane) {
  return {kValu, [=](Syntax& syntax) {
            const Operand result = syntax.operand(), mask = syntax.operand(),
                          sum = syntax.operand();
            return [=](Wave& wave) {
              gather(wave, result, [&](uint32_t lane) {
                const uint32_t earlier = ((uint64_t{1} << lane) - 1) >> first_lane;
                return std::popcount(mask.in_lane(wave, lane) & earlier) + sum.in_lane(wave, lane);
              });
            };
          }};
}

// With no lane active, it reads lane 0.
Action read_first_lane(Syntax& syntax) {
  const Operand result = syntax.operand(), data = syntax.operand();
  return [=](Wave& wave) {
    const uint32_t lane = wave.exec() ? std::countr_zero(wave.exec()) : 0;
    wave.set_scalar(result.registers, data.in_lane(wave, lane));
  };
}

// These two ignore EXEC. The compiler spills SGPRs with them.
Action read_lane(Syntax& syntax) {
  const Operand result = syntax.operand(), data = syntax.operand(), lane = syntax.operand();
  return [=](Wave& wave) {
    wave.set_scalar(result.registers, data.in_lane(wave, lane.uniform(wave) % wave.lanes));
  };
}

Action write_lane(Syntax& syntax) {
  const Operand result = syntax.operand(), data = syntax.operand(), lane = syntax.operand();
  return [=](Wave& wave) {
    wave.vector(result.registers.first)[lane.uniform(wave) % wave.lanes] = data.uniform(wave);
  };
}

}  // namespace

void add_lane_instructions(Table& table) {
  table.add({
      {"ds_bpermute_b32", {kLds, backward_permute}},
      {"v_permlane16_b32", permute_in_rows(/*crosses_rows=*/false)},
      {"v_permlanex16_b32", permute_in_rows(/*crosses_rows=*/true)},
      {"v_permlane16_swap_b32", swap_runs(16)},
      {"v_permlane32_swap_b32", swap_runs(32)},
      {"v_swap_b32", {kValu, swap_registers}},
      {"v_mbcnt_lo_u32_b32", count_earlier_lanes(0)},
      {"v_mbcnt_hi_u32_b32", count_earlier_lanes(32)},
      {"v_readfirstlane_b32", {kValu, read_first_lane}},
      {"v_readlane_b32", {kValu, read_lane}},
      {"v_writelane_b32", {kValu, write_lane}},
  });
}

}  // namespace opkiln::interpreter
