// Hands each tile of a softmax, or of its backward pass, to the schedule that the plan names.
#pragma once

#include "cpu/schedules/in_registers.h"
#include "cpu/schedules/in_tiles.h"
#include "cpu/schedules/pipelined.h"

namespace softmax_ext::cpu::CPU_CAPABILITY {

// Only what a plan can ask for is compiled.
template <class Op, bool Log, bool HasOptions, class Tile, class C>
void run_tile(const Softmax& call, const Tile& tile, Scratch<C>& scratch) {
  const Plan& plan = tile.plan;
  if constexpr (!kInstructionSet.is_emulated && !HasOptions) {
    if (plan.schedule == Schedule::kInRegisters)
      return InRegisters(call, tile, scratch).template run<Op>();
  }
  if constexpr (!kInstructionSet.is_emulated && Tile::kRows && !(Log && HasOptions)) {
    if (plan.schedule == Schedule::kPipelined) {
      return with_element_type<Tile, true>(
          plan, [&]<class T>() { run_pipelined<Op, T, HasOptions>(call, tile, scratch); });
    }
  }
  const auto in_tiles = [&]<class T>() { InTiles<Op, T, Tile>(call, tile).run(tile, scratch); };
  if constexpr (HasOptions) {
    in_tiles.template operator()<C>();
  } else {
    with_element_type<Tile>(plan, in_tiles);
  }
}

// Op<C, Log, HasOptions> is the op for each kind of call.
template <template <class, bool, bool> class Op>
void run_op(const Softmax& call) {
  traverse(call.shape, make_plan(call, kInstructionSet),
           [&]<class C>(const auto& tile, Scratch<C>& scratch) {
    const auto run = [&]<bool Log>() {
      call.load.has_options() ? run_tile<Op<C, Log, true>, Log, true>(call, tile, scratch)
                              : run_tile<Op<C, Log, false>, Log, false>(call, tile, scratch);
    };
    call.log ? run.template operator()<true>() : run.template operator()<false>();
  });
}

}  // namespace softmax_ext::cpu::CPU_CAPABILITY
