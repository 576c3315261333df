// The kernel's number for a thread.
#ifndef TENON_BASE_THREAD_ID_H_
#define TENON_BASE_THREAD_ID_H_

#include <sys/syscall.h>
#include <unistd.h>

namespace tenon {

// glibc has `gettid` only from 2.30 on, and the wheels are built on 2.28.
inline pid_t ThreadId() { return static_cast<pid_t>(syscall(SYS_gettid)); }

}  // namespace tenon

#endif  // TENON_BASE_THREAD_ID_H_
