#pragma once

#include <string_view>

// One fault in one process, set by its environment.
//
//   FAULT_POINT    a kind of call; see points.cpp
//   FAULT_NUMBER   the fault strikes at this one of those calls, counted from 0
//   FAULT_EFFECT   one or more of the words below
//   FAULT_SOURCE   the checkpoint's folder: reads of other files are left alone
//   FAULT_LOG      gets the lines "start PID", "call POINT" if FAULT_CENSUS is set, and
//                  "fired SECONDS FILE", on the monotonic clock
//
//   error       this call and all later ones fail
//   transient   this call and the next fail
//   once        this call alone fails
//   short       reads give at most 4 KiB from now on
//   slow        calls take 2 ms longer from now on, and the checkpoint seems to lie on NFS
//   truncate    the weight files are really cut to 1 KiB
//   term, int, kill, stop   the process gets that signal
//   cancel      its launcher gets SIGTERM
//   pause       the call takes 3 s longer, and so do those that other threads make meanwhile
//   hang        the call never returns

namespace tpload::faults {

/// Counts a call and carries out the effects. True if the call is to fail.
bool strikes(std::string_view point, const char* file = "");

/// Whether the fault has struck, and has this effect.
bool is_under(std::string_view effect);

bool has_effect(std::string_view effect);

/// Empty if it is not set.
std::string_view setting(const char* name);

// For a process that meets one fault after another, and finds these by name.
extern "C" {

/// Starts afresh, by the environment as it now is.
void fault_arm();
void fault_disarm();

/// `strikes`, for a point in the program's own code.
bool fault_strikes(const char* point);
}

}  // namespace tpload::faults
