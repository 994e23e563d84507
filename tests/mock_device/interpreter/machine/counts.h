// What a launch executed, summed over its waves. native.py has the same struct.
#pragma once

#include <cstdint>

namespace opkiln::interpreter {

enum Class : uint32_t {
  kMatrix,
  kValu,
  kTranscendental,  // These run at a quarter of the rate of other VALU instructions.
  kSalu,
  kLds,
  kGlobal,
  kScratch,
  kScalarLoad,
  kWait,
  kBarrier,
  kBranch,
  kHint,
  kClassCount,
};

struct Counts {
  uint64_t by_class[kClassCount];
  uint64_t waves;
  uint64_t multiply_adds;  // Of matrix instructions.
  uint64_t bytes_loaded, bytes_stored;

  // A round trip is a wait for a global load that no earlier wait has sat through. Every load that
  // is in flight by then shares the trip.
  uint64_t round_trips;
  uint64_t overlapped_trips;  // A matrix instruction or `v_dot2` ran between the load and the wait.
  uint64_t bytes_in_flight;   // For one lane, summed over the trips.
};

}  // namespace opkiln::interpreter
