// What copy_groups.h asks of the mock device's executor. Both concern the lane that is running.
#pragma once

#include <stdint.h>

namespace opkiln::mock {

void commit_copies();
void finish_groups_but(uint32_t latest);

}  // namespace opkiln::mock
