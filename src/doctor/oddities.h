#pragma once

#include "doctor/checkup.h"

// Each marks the ranks that are at fault or unlike the others in some columns, and says why.

namespace tpload {

void compare_equipment(const Job& job, Checkup& checkup);
void compare_storage(const Job& job, Checkup& checkup);
void compare_network(const Job& job, Checkup& checkup);

}  // namespace tpload
