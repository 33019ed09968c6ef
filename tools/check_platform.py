"""Keeps system headers and system calls inside src/base/platform, but for the parts that need Linux."""

import re

CHECKED = r"(src|include|python/src)/.*\.(h|cpp)"
# The files that may use the system. The platform layer's own headers may not, unless they name their system.
SYSTEM_FILES = [
    r"src/base/platform/\w+_(posix|linux)\.(h|cpp)",
    # The monitor reads /proc, and takes over its process's signals and children.
    r"src/profiler/monitor/.*",
    # The ranks of a job find each other through a socket or a locked file, and dump their state on a signal.
    r"src/distributed/(rendezvous/(tcp_store|file_store)|job/signals)\.cpp",
    # The back ends wrap Gloo and MPI, and set how those libraries' threads are scheduled.
    r"src/distributed/plugins/.*",
]
# A C++ standard header has no extension. Any header with one is the system's, unless it matches this pattern.
PORTABLE_HEADERS = (
    r"(taper|boost|CLI|flatbuffers|fmt|hwy|kissfft|nanobind|numpy|protozero|rapidjson|sanitizer)/.*"
    r"|(libdeflate|zlib|pcre2|utf8proc|stddef|stdint|Python|frameobject|structmember"
    r"|\w*intrin|arm_neon|cpuid)\.h"
    r"|(sndfile|soxr)\.h"
)
# Python's and the standard library's headers bring many system headers along, so the calls are checked too. A
# name that is also a usual one for Taper's own functions, such as `open`, `read` or `stat`, cannot be.
SYSTEM_CALLS = (
    r"pthread_\w+|sched_\w+|posix_\w+|dl(open|close|sym|error|addr|info|_iterate_phdr)"
    r"|sig(action|procmask|fillset|emptyset|timedwait)|signal|kill|fork|exec[lv]p?e?|waitpid|popen|pipe2"
    r"|get(pid|ppid|tid|uid|euid|cwd|rusage|rlimit|auxval|hostname|opt|opt_long)|sysconf|sysinfo|syscall|prctl"
    r"|mmap|munmap|madvise|mprotect|mlock|clock_gettime|gettimeofday|nanosleep|usleep|isatty|ioctl|fcntl"
    r"|[fl]stat|pread|pwrite|fsync|ftruncate|flock|fileno|fdopen|unlink|mkdir|chmod|readlink|realpath|opendir"
    r"|fnmatch|memmem"
)
COMMENT_OR_LITERAL = re.compile(
    r"""//[^\n]*|/\*.*?\*/|R"(\w*)\(.*?\)\1"|"(?:\\.|[^"\\\n])*"|(?<!\w)'(?:\\.|[^'\\\n])+'""", re.DOTALL
)
CURE = "Use src/base/platform, or add to it"


def violations(path: str, text: str) -> list[tuple[int, str]]:
    """The line and the message of each violation. `path` is relative to the project's root."""
    if not re.fullmatch(CHECKED, path) or any(re.fullmatch(pattern, path) for pattern in SYSTEM_FILES):
        return []
    found: list[tuple[int, str]] = []

    def report(match: re.Match[str], message: str) -> None:
        found.append((text.count("\n", 0, match.start()) + 1, f"{message}. {CURE}"))

    for match in re.finditer(r"^[ \t]*#\s*include\s*<(.*\.h)>", text, re.MULTILINE):
        if not re.fullmatch(PORTABLE_HEADERS, match[1]):
            report(match, f"<{match[1]}> is a system header")
    for match in COMMENT_OR_LITERAL.finditer(text):
        if match[0].startswith(('"/proc/', '"/sys/')):
            report(match, f"{match[0]} is a file of Linux's")
        elif re.fullmatch(r'"base/platform/\w+_(posix|linux)\.h"', match[0]):
            report(match, f"{match[0]} belongs to one system")
    # Blanks take the place of comments and literals, so that the offsets stay the same.
    code = COMMENT_OR_LITERAL.sub(lambda match: " " * len(match[0]), text)
    for match in re.finditer(rf"(?<![\w.])(?<!->)({SYSTEM_CALLS})\(", code):
        report(match, f"{match[1]}() calls the operating system")
    return found
