// The limits that Linux's control groups put on a process, as a container does. Both versions are read.
#pragma once

#include <cstdint>
#include <string>

namespace taper::detail::platform {

// The tightest limit of `group` and its ancestors, in the tree of groups that is mounted at `root`. The
// limits are in whole CPUs and in bytes. If no group has a limit, the result is the largest int64_t.
int64_t cgroup_cpu_limit(const std::string& root, const std::string& group);
int64_t cgroup_memory_limit(const std::string& root, const std::string& group);

// The tightest limits of the groups that this process is in.
int64_t own_cgroup_cpu_limit();
int64_t own_cgroup_memory_limit();

}  // namespace taper::detail::platform
