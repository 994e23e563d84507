// Groups of asynchronous copies, with which a pipeline waits for its oldest stage while the others
// are still on their way. Only for GPUs with OPKILN_HAS_ASYNC_COPY.
//
//   commit_copies()              makes a group of the copies that this thread has started since its
//                                last call. The group may be empty.
//   finish_groups_but<kLatest>() does what finish_copies() does, for all the thread's groups but
//                                the latest few.
#pragma once

#include "kernels/portable/shared_memory.h"

#if defined(OPKILN_MOCK_DEVICE)
#include "kernels/portable/async/mock_interface.h"
#endif

namespace opkiln {

#if defined(OPKILN_MOCK_DEVICE)
using mock::commit_copies;

template <uint32_t kLatest>
OPKILN_DEVICE void finish_groups_but() {
  mock::finish_groups_but(kLatest);
}
#else
OPKILN_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <uint32_t kLatest>
OPKILN_DEVICE void finish_groups_but() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kLatest) : "memory");
}
#endif

}  // namespace opkiln
