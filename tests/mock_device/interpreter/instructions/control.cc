// Branches, waits, barriers and the instructions that only concern timing.
#include "tests/mock_device/interpreter/decoder/table.h"
#include "tests/mock_device/interpreter/machine/fault.h"

namespace opkiln::interpreter {
namespace {

constexpr uint32_t kAny = ~0u;

// The operand counts words from the next instruction.
Definition branch(RegisterNumber tested, bool is_taken_if_set) {
  return {kBranch, [=](Syntax& syntax) {
            const int16_t words = syntax.operand().constant;
            const Operand bits =
                tested == kScc ? syntax.implicit({kScc, 1}) : syntax.implicit_mask(tested);
            return [=](Wave& wave) {
              if ((bits.uniform(wave) != 0) == is_taken_if_set) wave.pc += 4 * words;
            };
          }};
}

Action always_branch(Syntax& syntax) {
  return [words = int16_t(syntax.operand().constant)](Wave& wave) { wave.pc += 4 * words; };
}

// Calls and returns are made of saving the next instruction's address, and of jumping to another.
Definition exchange_pc(bool saves, bool jumps) {
  return {kBranch, [=](Syntax& syntax) {
            const Operand saved = saves ? syntax.operand(kB64) : Operand{};
            const Operand target = jumps ? syntax.operand(kB64) : Operand{};
            return [=](Wave& wave) {
              const uint64_t next = jumps ? target.uniform(wave) : wave.pc;
              wave.set_scalar(saved.registers, wave.pc);
              wave.pc = next;
            };
          }};
}

// LDS instructions finish in order, so even with scalar loads among them, lgkmcnt(n) leaves at most
// the last n.
Action wait_on_named_counters(Syntax& syntax) {
  const uint32_t vm = syntax.number("vmcnt", kAny), lgkm = syntax.number("lgkmcnt", kAny);
  syntax.modifier("expcnt");  // It counts exports, which only graphics has.
  return [=](Wave& wave) {
    wave.waits.wait(kLoadCnt, vm);
    wave.waits.wait(kDsCnt, lgkm);
    wave.waits.wait(kKmCnt, lgkm);
  };
}

Definition wait_on(Counter counter) {
  return {kWait, [=](Syntax& syntax) {
            Operand count = syntax.operand();
            if (syntax.has_operand()) {  // gfx10 and gfx11 add an SGPR, which compilers leave null.
              if (count.registers.count > 0) fail("a count in a register is not implemented");
              count = syntax.operand();
            }
            return [=](Wave& wave) { wave.waits.wait(counter, count.constant); };
          }};
}

// The operand's low byte is for dscnt, and its high one for the other counter.
Definition wait_on_lds_and(Counter counter) {
  return {kWait, [=](Syntax& syntax) {
            return [=, counts = syntax.operand().constant](Wave& wave) {
              wave.waits.wait(counter, counts >> 8 & 63);
              wave.waits.wait(kDsCnt, counts & 63);
            };
          }};
}

// gfx12 splits the barrier in two, and calls the whole block's barrier -1.
Definition barrier(bool signals, bool waits) {
  return {kBarrier, [=](Syntax& syntax) {
            if (syntax.has_operand() && int16_t(syntax.operand().constant) != -1) {
              fail("named barriers are not implemented");
            }
            return [=](Wave& wave) {
              if (signals) wave.waits.signal_barrier();
              if (!waits) return;
              wave.waits.await_barrier();
              wave.state = Wave::kAtBarrier;
            };
          }};
}

Action end(Syntax&) {
  return [](Wave& wave) { wave.state = Wave::kEnded; };
}

Action padding(Syntax&) {
  return [](Wave&) { fail("the kernel has run into the padding after its code"); };
}

Action set_rounding(Syntax& syntax) {
  return [bits = syntax.operand().constant](Wave& wave) { wave.mode.round = bits; };
}

Action set_subnormals(Syntax& syntax) {
  return [bits = syntax.operand().constant](Wave& wave) { wave.mode.denorm = bits; };
}

Action start_indexing(Syntax& syntax) {
  const Operand index = syntax.operand();
  const std::string_view names = syntax.modifier("gpr_idx").value_or("");
  uint32_t operands = 0;
  for (const auto& [name, operand] :
       {std::pair{"SRC0", kSource0}, {"SRC1", kSource1}, {"SRC2", kSource2}, {"DST", kResult}}) {
    if (names.find(name) != names.npos) operands |= operand;
  }
  return [=](Wave& wave) {
    wave.scalars[kM0] = (index.uniform(wave) & 255) | operands << 12;
    wave.indexed_operands = operands;
  };
}

Action stop_indexing(Syntax&) {
  return [](Wave& wave) { wave.indexed_operands = 0; };
}

// gfx10 keeps the base of scratch memory in hardware registers. Here each wave's starts at zero.
Action set_hardware_register(Syntax& syntax) {
  const std::string_view name = syntax.word();
  if (!name.starts_with("hwreg(HW_REG_FLAT_SCR_")) fail("unknown operand `", name, "`");
  syntax.operand();
  return [](Wave&) {};
}

Action hint(Syntax& syntax) {
  syntax.ignore_the_rest();
  return [](Wave&) {};
}

// A wave that is about to end gives its VGPRs back early. Other messages have effects.
Action send_message(Syntax& syntax) {
  const auto message = syntax.modifier("sendmsg").value_or("");
  if (message != "MSG_DEALLOC_VGPRS") fail("unknown message `", message, "`");
  return [](Wave&) {};
}

// There are no caches to invalidate, but on gfx12 doing so counts as a load.
Action invalidate(Syntax& syntax) {
  syntax.modifier("scope");
  return [](Wave& wave) { wave.waits.issue(kLoadCnt, {}); };
}

}  // namespace

// clang-format off
void add_control_instructions(Table& table) {
  table.add({
      {"s_branch",                        {kBranch, always_branch}},
      {"s_cbranch_scc0",                  branch(kScc, false)},
      {"s_cbranch_scc1",                  branch(kScc, true)},
      {"s_cbranch_vccz",                  branch(kVcc, false)},
      {"s_cbranch_vccnz",                 branch(kVcc, true)},
      {"s_cbranch_execz",                 branch(kExec, false)},
      {"s_cbranch_execnz",                branch(kExec, true)},
      {"s_getpc_b64",                     exchange_pc(/*saves=*/true, /*jumps=*/false)},
      {"s_setpc_b64",                     exchange_pc(/*saves=*/false, /*jumps=*/true)},
      {"s_swappc_b64",                    exchange_pc(/*saves=*/true, /*jumps=*/true)},
      {"s_endpgm",                        {kBranch, end}},
      {"s_code_end",                      {kBranch, padding}},

      {"s_waitcnt",                       {kWait, wait_on_named_counters}},
      {"s_wait_loadcnt",                  wait_on(kLoadCnt)},
      {"s_wait_storecnt s_waitcnt_vscnt", wait_on(kStoreCnt)},
      {"s_wait_dscnt",                    wait_on(kDsCnt)},
      {"s_wait_kmcnt",                    wait_on(kKmCnt)},
      {"s_wait_loadcnt_dscnt",            wait_on_lds_and(kLoadCnt)},
      {"s_wait_storecnt_dscnt",           wait_on_lds_and(kStoreCnt)},
      {"s_barrier",                       barrier(/*signals=*/true, /*waits=*/true)},
      {"s_barrier_signal",                barrier(/*signals=*/true, /*waits=*/false)},
      {"s_barrier_wait",                  barrier(/*signals=*/false, /*waits=*/true)},

      {"s_round_mode",                    {kSalu, set_rounding}},
      {"s_denorm_mode",                   {kSalu, set_subnormals}},
      {"s_set_gpr_idx_on",                {kSalu, start_indexing}},
      {"s_set_gpr_idx_off",               {kSalu, stop_indexing}},
      {"s_setreg_b32",                    {kSalu, set_hardware_register}},
      {"s_sendmsg",                       {kHint, send_message}},
      {"global_inv",                      {kHint, invalidate}},
      // These keep an instruction clear of a hazard in the pipeline, or tune its scheduling.
      {"s_nop s_waitcnt_depctr s_wait_alu s_delay_alu s_clause s_setprio", {kHint, hint}},
      {"v_nop s_sleep s_inst_prefetch s_set_inst_prefetch_distance",       {kHint, hint}},
      // These concern caches, and counters that only graphics uses.
      {"buffer_gl0_inv s_wait_expcnt s_wait_samplecnt s_wait_bvhcnt",      {kHint, hint}},
  });
}
// clang-format on

}  // namespace opkiln::interpreter
