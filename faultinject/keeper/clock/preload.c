/* Puts a process on its job's clock, which is the real one plus an offset in a shared file.
 *
 * A timed wait writes its deadline to that file, and then blocks for real. The keeper raises the
 * offset when the whole job waits, and kicks each thread that is then overdue with a signal.
 * The library is loaded through LD_PRELOAD, and changes nothing until the process joins a clock.
 */
#define _GNU_SOURCE
#undef _FORTIFY_SOURCE /* Its headers define functions that are replaced here. */
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/futex.h>
#include <poll.h>
#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/select.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <time.h>
#include <unistd.h>

#if !defined(__x86_64__) && !defined(__aarch64__)
#error "The keeper knows the system calls of x86-64 and arm64 only."
#endif

typedef int64_t ns;
#define MILLISECOND 1000000LL
#define SECOND 1000000000LL
/* Some 126 years. Twice as much still fits. */
#define NEVER (4 * SECOND * SECOND)

/* The shared file. protocol/clock.py states the same layout, and says what each word means. */
#define KICK (SIGRTMAX - 2)
#define SLOTS 8192
#define JUMPS (1 << 22)
struct slot {
    volatile int64_t tid, pid, deadline, length, wakes_at, watches_until, signal, interval;
};
struct jump {
    volatile ns file_time, offset;
};
static struct {
    volatile int64_t offset, next_round, slots_used, jumps_made, for_python[4];
    struct slot slots[SLOTS];
    struct jump jumps[JUMPS];
} *shared;

/* A signal handler uses these, so their first use must not allocate. */
#define PER_THREAD static __thread __attribute__((tls_model("initial-exec")))
PER_THREAD struct slot *own_slot;
PER_THREAD volatile sig_atomic_t was_kicked;
PER_THREAD struct timespec real_deadline;
PER_THREAD ns watches_until;
static struct slot *alarm_slots[NSIG];
static pthread_key_t slot_key;

/* libc's own function of this name. */
#define REAL(name) \
    ({ \
        static __typeof__(name) *found; \
        found ? found : (found = dlsym(RTLD_NEXT, #name)); \
    })

/* Older headers lack these. */
int pthread_cond_clockwait(pthread_cond_t *, pthread_mutex_t *, clockid_t, const struct timespec *);
int sem_clockwait(sem_t *, clockid_t, const struct timespec *);

/* ---- Time ---- */

static ns least(ns a, ns b) { return a < b ? a : b; }
static ns most(ns a, ns b) { return a > b ? a : b; }

static ns from_timespec(const struct timespec *t) {
    return t->tv_sec >= NEVER / SECOND ? NEVER : t->tv_sec * SECOND + t->tv_nsec;
}

static ns from_timeval(const struct timeval *t) {
    return from_timespec(&(struct timespec){t->tv_sec, t->tv_usec * 1000});
}

static struct timespec to_timespec(ns t) { return (struct timespec){t / SECOND, t % SECOND}; }
static struct timeval to_timeval(ns t) { return (struct timeval){t / SECOND, t % SECOND / 1000}; }

static ns real_time(clockid_t clock) {
    struct timespec t = {0, 0};
    REAL(clock_gettime)(clock, &t);
    return from_timespec(&t);
}

/* The job's monotonic clock. All deadlines are on it. */
static ns now(void) { return real_time(CLOCK_MONOTONIC) + shared->offset; }

static bool is_moved(clockid_t clock) {
    return shared && clock >= 0 && clock != CLOCK_PROCESS_CPUTIME_ID &&
           clock != CLOCK_THREAD_CPUTIME_ID;
}

/* What is malformed is left for libc to refuse. */
static bool is_timed(const struct timespec *t) {
    return shared && t && t->tv_sec >= 0 && t->tv_nsec >= 0 && t->tv_nsec < SECOND;
}

static ns time_until(clockid_t clock, const struct timespec *t) {
    return from_timespec(t) - real_time(clock) - shared->offset;
}

int clock_gettime(clockid_t clock, struct timespec *t) {
    int result = REAL(clock_gettime)(clock, t);
    if (result == 0 && is_moved(clock)) *t = to_timespec(from_timespec(t) + shared->offset);
    return result;
}

/* Releases of libc disagree on this one's prototype. */
int job_gettimeofday(struct timeval *, void *) __asm__("gettimeofday");
int job_gettimeofday(struct timeval *t, void *zone) {
    if (zone) memset(zone, 0, sizeof(struct timezone));
    if (t) *t = to_timeval(real_time(CLOCK_REALTIME) + (shared ? shared->offset : 0));
    return 0;
}

time_t time(time_t *copy) {
    struct timeval t;
    job_gettimeofday(&t, NULL);
    if (copy) *copy = t.tv_sec;
    return t.tv_sec;
}

/* ---- Waits ---- */

static long real_syscall(long number, long a, long b, long c) {
    return REAL(syscall)(number, a, b, c);
}

static pid_t own_tid(void) { return real_syscall(SYS_gettid, 0, 0, 0); }

/* NULL if none is free. The keeper then finds a timer that it cannot move, and does not jump. */
static struct slot *claim_slot(pid_t tid) {
    for (int64_t at = 0; at < SLOTS; at++) {
        struct slot *slot = &shared->slots[at];
        if (slot->tid || !__sync_bool_compare_and_swap(&slot->tid, 0, tid)) continue;
        slot->pid = getpid();
        for (int64_t used; (used = shared->slots_used) <= at;)
            __sync_bool_compare_and_swap(&shared->slots_used, used, at + 1);
        return slot;
    }
    return NULL;
}

static void release_slot(void *released) {
    struct slot *slot = released;
    own_slot = NULL;
    slot->deadline = slot->pid = 0;
    __atomic_store_n(&slot->tid, 0, __ATOMIC_RELEASE);
}

static void forget_slots(void) {
    own_slot = NULL;
    watches_until = 0;
    memset(alarm_slots, 0, sizeof alarm_slots);
    pthread_setspecific(slot_key, NULL);
}

/* Outside a wait the kick is blocked, so one that comes late interrupts nothing. */
static void mask_kick(int how) {
    sigset_t kick;
    sigemptyset(&kick);
    sigaddset(&kick, KICK);
    pthread_sigmask(how, &kick, NULL);
}

/* glibc never leaves a condition's wait for a signal, but does read its deadline again. */
static void on_kick(int signal) {
    (void)signal;
    was_kicked = true;
    if (own_slot && own_slot->deadline && now() >= own_slot->deadline)
        real_deadline = (struct timespec){0, 1};
}

struct wait {
    ns deadline;
    /* When it ends if no kick comes. That is later for a thread that only watches. */
    ns end;
};

/* `until` is for how long the wait only watches for what others do, or 0. */
static struct wait begin_wait(ns length, ns until, clockid_t clock) {
    if (!own_slot) {
        own_slot = claim_slot(own_tid());
        pthread_setspecific(slot_key, own_slot);
    }
    mask_kick(SIG_UNBLOCK);
    ns offset = shared->offset, began = real_time(CLOCK_MONOTONIC) + offset;
    ns deadline = began + most(length, 0);
    until = own_slot && length > 0 && length <= 300 * MILLISECOND && until > deadline ? until : 0;
    ns end = most(deadline, least(shared->next_round, until));
    real_deadline = to_timespec(real_time(clock) + (end - began));
    if (own_slot) {
        own_slot->length = length;
        own_slot->watches_until = until;
        own_slot->wakes_at = end - offset;
        __atomic_store_n(&own_slot->deadline, deadline, __ATOMIC_RELEASE);
    }
    return (struct wait){deadline, end};
}

static void end_wait(void) {
    if (own_slot) own_slot->deadline = 0;
    mask_kick(SIG_BLOCK);
}

/* Makes a call that may wait for `length`, and again if only a kick has interrupted it.
 * The call takes its timeout from `left`, `left_ms` or `real_deadline`. */
#define WAIT_ON(clock, length, until, call) \
    ({ \
        struct wait wait = begin_wait(length, until, clock); \
        long result; \
        for (ns limit = wait.end;; limit = now() >= wait.deadline ? 0 : wait.end) { \
            was_kicked = false; \
            ns left_ns = most(limit - now(), 0); \
            __attribute__((unused)) struct timespec left = to_timespec(left_ns); \
            __attribute__((unused)) int left_ms = \
                least((left_ns + MILLISECOND - 1) / MILLISECOND, INT32_MAX); \
            result = (call); \
            if (result >= 0 || errno != EINTR || !was_kicked) break; \
        } \
        end_wait(); \
        result; \
    })
#define WAIT(length, call) WAIT_ON(CLOCK_MONOTONIC, length, watches_until, call)

static int sleep_for(ns length, struct timespec *remainder) {
    ns deadline = now() + length;
    int result = WAIT(length, REAL(nanosleep)(&left, NULL));
    if (result && remainder) *remainder = to_timespec(most(deadline - now(), 0));
    return result;
}

int nanosleep(const struct timespec *t, struct timespec *remainder) {
    return is_timed(t) ? sleep_for(from_timespec(t), remainder) : REAL(nanosleep)(t, remainder);
}

int clock_nanosleep(clockid_t clock, int flags, const struct timespec *t, struct timespec *rest) {
    if (!is_timed(t) || !is_moved(clock)) return REAL(clock_nanosleep)(clock, flags, t, rest);
    bool is_absolute = flags & TIMER_ABSTIME;
    ns length = is_absolute ? time_until(clock, t) : from_timespec(t);
    return sleep_for(length, is_absolute ? NULL : rest) ? errno : 0;
}

int usleep(useconds_t microseconds) {
    struct timespec t = to_timespec(microseconds * 1000LL);
    return nanosleep(&t, NULL);
}

unsigned sleep(unsigned seconds) {
    struct timespec t = {seconds, 0};
    return nanosleep(&t, &t) ? t.tv_sec : 0;
}

/* A thread that wants Python's GIL asks again every 5 ms, and is woken when it is free. */
static ns condition_watches_until(ns length) {
    return length > 4900000 && length <= 5 * MILLISECOND ? NEVER : watches_until;
}

/* On x86-64, dlsym may find the version that is for the conditions of glibc 2.2. */
static int real_timedwait(pthread_cond_t *c, pthread_mutex_t *m, const struct timespec *t) {
    static __typeof__(pthread_cond_timedwait) *found;
    if (!found) found = dlvsym(RTLD_NEXT, "pthread_cond_timedwait", "GLIBC_2.3.2");
    if (!found) found = REAL(pthread_cond_timedwait);
    return found(c, m, t);
}

int pthread_cond_timedwait(pthread_cond_t *c, pthread_mutex_t *m, const struct timespec *t) {
    if (!is_timed(t)) return real_timedwait(c, m, t);
    /* A condition does not say which clock it has, but only one of them has run for 31 years. */
    clockid_t clock = t->tv_sec > 1000000000 ? CLOCK_REALTIME : CLOCK_MONOTONIC;
    ns length = time_until(clock, t);
    return WAIT_ON(
        clock, length, condition_watches_until(length), real_timedwait(c, m, &real_deadline));
}

int pthread_cond_clockwait(
    pthread_cond_t *c, pthread_mutex_t *m, clockid_t clock, const struct timespec *t) {
    if (!is_timed(t)) return REAL(pthread_cond_clockwait)(c, m, clock, t);
    ns length = time_until(clock, t);
    return WAIT_ON(
        clock, length, condition_watches_until(length),
        REAL(pthread_cond_clockwait)(c, m, clock, &real_deadline));
}

#define WAIT_UNTIL(clock, t, call) WAIT_ON(clock, time_until(clock, t), watches_until, call)

int sem_timedwait(sem_t *s, const struct timespec *t) {
    if (!is_timed(t)) return REAL(sem_timedwait)(s, t);
    return WAIT_UNTIL(CLOCK_REALTIME, t, REAL(sem_timedwait)(s, &real_deadline));
}

int sem_clockwait(sem_t *s, clockid_t clock, const struct timespec *t) {
    if (!is_timed(t)) return REAL(sem_clockwait)(s, clock, t);
    return WAIT_UNTIL(clock, t, REAL(sem_clockwait)(s, clock, &real_deadline));
}

/* These two are rarely given a timeout. They get the right one, and hold the clock meanwhile. */
#define REAL_DEADLINE(t) \
    (is_timed(t) ? (struct timespec[]){to_timespec(most(from_timespec(t) - shared->offset, 0))} : t)

int pthread_mutex_timedlock(pthread_mutex_t *m, const struct timespec *t) {
    return REAL(pthread_mutex_timedlock)(m, REAL_DEADLINE(t));
}

int pthread_mutex_clocklock(pthread_mutex_t *, clockid_t, const struct timespec *);
int pthread_mutex_clocklock(pthread_mutex_t *m, clockid_t clock, const struct timespec *t) {
    return REAL(pthread_mutex_clocklock)(m, clock, REAL_DEADLINE(t));
}

/* libstdc++'s futures and Rust's locks wait on a futex by themselves. */
long syscall(long number, ...) {
    long a[6];
    va_list arguments;
    va_start(arguments, number);
    for (int at = 0; at < 6; at++) a[at] = va_arg(arguments, long);
    va_end(arguments);
    const struct timespec *t = (const struct timespec *)a[3];
    int operation = number == SYS_futex ? a[1] & FUTEX_CMD_MASK : -1;
#define WITH_TIMEOUT(timeout) REAL(syscall)(number, a[0], a[1], a[2], timeout, a[4], a[5])
    if (operation == FUTEX_WAIT && is_timed(t)) return WAIT(from_timespec(t), WITH_TIMEOUT(&left));
    if (operation == FUTEX_WAIT_BITSET && is_timed(t)) {
        clockid_t clock = a[1] & FUTEX_CLOCK_REALTIME ? CLOCK_REALTIME : CLOCK_MONOTONIC;
        return WAIT_UNTIL(clock, t, WITH_TIMEOUT(&real_deadline));
    }
    return WITH_TIMEOUT(t);
}

int sigtimedwait(const sigset_t *signals, siginfo_t *info, const struct timespec *t) {
    if (!is_timed(t)) return REAL(sigtimedwait)(signals, info, t);
    sigset_t others = *signals;
    sigdelset(&others, KICK);
    return WAIT(from_timespec(t), REAL(sigtimedwait)(&others, info, &left));
}

/* ---- Waits for descriptors ---- */

static const sigset_t *allowing_kick(const sigset_t *mask, sigset_t *copy) {
    if (!mask) return NULL;
    *copy = *mask;
    sigdelset(copy, KICK);
    return copy;
}
#define ALLOWING_KICK(mask) allowing_kick(mask, &(sigset_t){{0}})

int poll(struct pollfd *fds, nfds_t count, int ms) {
    if (!shared || ms <= 0) return REAL(poll)(fds, count, ms);
    return WAIT(ms * MILLISECOND, REAL(poll)(fds, count, left_ms));
}

/* What a program that is built with _FORTIFY_SOURCE calls. */
int __poll_chk(struct pollfd *fds, nfds_t count, int ms, size_t size) {
    if (size / sizeof *fds < count) abort();
    return poll(fds, count, ms);
}

int ppoll(struct pollfd *fds, nfds_t count, const struct timespec *t, const sigset_t *mask) {
    if (!is_timed(t)) return REAL(ppoll)(fds, count, t, mask);
    return WAIT(from_timespec(t), REAL(ppoll)(fds, count, &left, ALLOWING_KICK(mask)));
}

int pselect(
    int count, fd_set *r, fd_set *w, fd_set *e, const struct timespec *t, const sigset_t *mask) {
    if (!is_timed(t)) return REAL(pselect)(count, r, w, e, t, mask);
    return WAIT(from_timespec(t), REAL(pselect)(count, r, w, e, &left, ALLOWING_KICK(mask)));
}

int select(int count, fd_set *r, fd_set *w, fd_set *e, struct timeval *t) {
    if (!shared || !t || t->tv_sec < 0 || t->tv_usec < 0) return REAL(select)(count, r, w, e, t);
    ns length = from_timeval(t), deadline = now() + length;
    int result = WAIT(length, REAL(pselect)(count, r, w, e, &left, NULL));
    *t = to_timeval(most(deadline - now(), 0));
    return result;
}

/* gloo's thread wakes a hundred times a second, only to see whether it should go on. */
static ns epoll_watches_until(int ms) {
    char name[16] = "";
    if (ms == 10) prctl(PR_GET_NAME, name);
    return strcmp(name, "gloo_tcp_loop") == 0 ? NEVER : watches_until;
}

int epoll_wait(int fd, struct epoll_event *events, int count, int ms) {
    if (!shared || ms <= 0) return REAL(epoll_wait)(fd, events, count, ms);
    return WAIT_ON(
        CLOCK_MONOTONIC, ms * MILLISECOND, epoll_watches_until(ms),
        REAL(epoll_wait)(fd, events, count, left_ms));
}

int epoll_pwait(int fd, struct epoll_event *events, int count, int ms, const sigset_t *mask) {
    if (!shared || ms <= 0) return REAL(epoll_pwait)(fd, events, count, ms, mask);
    return WAIT(
        ms * MILLISECOND, REAL(epoll_pwait)(fd, events, count, left_ms, ALLOWING_KICK(mask)));
}

/* The store's client sets SO_RCVTIMEO. */
ssize_t recv(int fd, void *buffer, size_t size, int flags) {
    struct timeval t = {0, 0};
    if (shared && !(flags & MSG_DONTWAIT))
        getsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &t, &(socklen_t){sizeof t});
    if (!from_timeval(&t)) return REAL(recv)(fd, buffer, size, flags);
    return WAIT_ON(
        CLOCK_MONOTONIC, from_timeval(&t), 0,
        REAL(recv)(fd, buffer, size, left_ms ? flags : flags | MSG_DONTWAIT));
}

/* ---- Alarms, which the keeper sends ---- */

/* A `length` of 0 cancels it. False if the process has no clock, or no slot is free. */
bool hangsim_alarm(int signal, ns length, ns interval) {
    if (shared && !alarm_slots[signal]) alarm_slots[signal] = claim_slot(getpid());
    struct slot *slot = alarm_slots[signal];
    if (!slot) return false;
    slot->signal = signal;
    slot->length = length;
    slot->interval = interval;
    slot->watches_until = 0;
    slot->wakes_at = NEVER;
    __atomic_store_n(&slot->deadline, length ? now() + length : 0, __ATOMIC_RELEASE);
    return true;
}

int getitimer(__itimer_which_t which, struct itimerval *timer) {
    const struct slot *slot = alarm_slots[SIGALRM];
    if (which != ITIMER_REAL || !slot) return REAL(getitimer)(which, timer);
    ns deadline = slot->deadline;
    timer->it_value = to_timeval(deadline ? most(deadline - now(), 1000) : 0);
    timer->it_interval = to_timeval(slot->interval);
    return 0;
}

int setitimer(__itimer_which_t which, const struct itimerval *timer, struct itimerval *old) {
    if (!shared || which != ITIMER_REAL || !timer || timer->it_value.tv_sec < 0)
        return REAL(setitimer)(which, timer, old);
    if (old) getitimer(which, old);
    if (hangsim_alarm(SIGALRM, from_timeval(&timer->it_value), from_timeval(&timer->it_interval)))
        return 0;
    return REAL(setitimer)(which, timer, old);
}

unsigned alarm(unsigned seconds) {
    struct itimerval old;
    setitimer(ITIMER_REAL, &(struct itimerval){{0, 0}, {seconds, 0}}, &old);
    return old.it_value.tv_sec + (old.it_value.tv_usec > 0);
}

/* The `timeout` command has a POSIX timer with no event, which is an alarm by another name. */
static timer_t alarm_timer;
static pid_t alarm_timer_owner;

static bool is_alarm(timer_t timer) {
    return alarm_timer_owner == getpid() && timer == alarm_timer;
}

/* Before glibc 2.34 they are in a library that may not be loaded. */
#define REAL_TIMER(name) \
    ({ \
        static __typeof__(name) *found; \
        found ? found : (found = dlsym(dlopen("librt.so.1", RTLD_LAZY), #name)); \
    })

int timer_create(clockid_t clock, struct sigevent *event, timer_t *timer) {
    int result = REAL_TIMER(timer_create)(clock, event, timer);
    if (result == 0 && !event && is_moved(clock)) {
        alarm_timer = *timer;
        alarm_timer_owner = getpid();
    }
    return result;
}

int timer_settime(timer_t timer, int flags, const struct itimerspec *t, struct itimerspec *old) {
    if (is_alarm(timer) && !flags && !old &&
        hangsim_alarm(SIGALRM, from_timespec(&t->it_value), from_timespec(&t->it_interval)))
        return 0;
    return REAL_TIMER(timer_settime)(timer, flags, t, old);
}

int timer_delete(timer_t timer) {
    if (is_alarm(timer)) {
        hangsim_alarm(SIGALRM, 0, 0);
        alarm_timer_owner = 0;
    }
    return REAL_TIMER(timer_delete)(timer);
}

/* ---- The program's own signals ---- */

/* Linux wakes the main thread for a signal that is sent to the process, but a thread that is
 * kicked or changes its mask meanwhile takes it first. The main thread would then sleep on, and
 * Python, which runs handlers only there, would never run it. So the signal is handed back. */
#define BIT(signal) (1ULL << ((signal)-1))
#define FROM_OUTSIDE \
    (BIT(SIGHUP) | BIT(SIGINT) | BIT(SIGQUIT) | BIT(SIGTERM) | BIT(SIGUSR1) | BIT(SIGUSR2) | \
     BIT(SIGALRM) | BIT(SIGCHLD))
static volatile sighandler_t handlers[NSIG];

static bool main_thread_takes(int signal) {
    char status[2048] = "";
    int fd = open("/proc/self/status", O_RDONLY | O_CLOEXEC);
    ssize_t size = read(fd, status, sizeof status - 1);
    close(fd);
    const char *blocked = size > 0 ? strstr(status, "SigBlk:") : NULL;
    return blocked && !strstr(status, "State:\tZ") &&
           !(strtoull(blocked + strlen("SigBlk:"), NULL, 16) & BIT(signal));
}

static void relay(int signal, siginfo_t *info, void *context) {
    (void)context;
    int error = errno;
    pid_t pid = getpid();
    bool is_handed_back = shared && info->si_code != SI_TKILL && own_tid() != pid &&
                          main_thread_takes(signal) && !real_syscall(SYS_tgkill, pid, pid, signal);
    errno = error;
    if (is_handed_back) was_kicked = true;
    else handlers[signal](signal);
}

/* A handler that asks who sent its signal is left alone, since handing back would lose that. */
static bool needs_relay(int signal, const struct sigaction *action) {
    return action && BIT(signal) & FROM_OUTSIDE && action->sa_handler != SIG_DFL &&
           action->sa_handler != SIG_IGN && !(action->sa_flags & (SA_SIGINFO | SA_RESETHAND));
}

int sigaction(int signal, const struct sigaction *action, struct sigaction *old) {
    if (signal < 1 || signal >= NSIG) return REAL(sigaction)(signal, action, old);
    /* A program that takes over or resets all signals must leave the kick alone. */
    if (shared && signal == KICK) action = NULL;
    sighandler_t earlier = handlers[signal];
    struct sigaction relayed;
    if (needs_relay(signal, action)) {
        handlers[signal] = action->sa_handler;
        relayed = *action;
        relayed.sa_sigaction = relay;
        relayed.sa_flags |= SA_SIGINFO;
        action = &relayed;
    }
    int result = REAL(sigaction)(signal, action, old);
    if (result == 0 && old && old->sa_sigaction == relay) {
        old->sa_handler = earlier;
        old->sa_flags &= ~SA_SIGINFO;
    }
    return result;
}

/* libc's would return `relay`, which cannot be put back as a plain handler. */
sighandler_t signal(int number, sighandler_t handler) {
    sighandler_t old = REAL(signal)(number, handler);
    return (void *)old == (void *)relay ? handlers[number] : old;
}

/* ---- File times ---- */

/* Adds the offset that was in force when the kernel stamped the file. */
static void move_file_time(struct timespec *t) {
    if (!is_timed(t)) return;
    ns stamp = from_timespec(t);
    int64_t low = 0, high = __atomic_load_n(&shared->jumps_made, __ATOMIC_ACQUIRE);
    while (low < high) {
        int64_t middle = (low + high) / 2;
        if (shared->jumps[middle].file_time <= stamp) low = middle + 1;
        else high = middle;
    }
    if (low) *t = to_timespec(stamp + shared->jumps[low - 1].offset);
}

static void move_file_times(struct timespec *modified, struct timespec *changed) {
    /* A time after the file's last change was set by the job, and so is on its clock already. */
    if (from_timespec(modified) <= from_timespec(changed)) move_file_time(modified);
    move_file_time(changed);
}

static int stat_at(int folder, const char *path, struct stat *found, int flags) {
    int result = path ? REAL(syscall)(SYS_newfstatat, folder, path, found, flags)
                      : REAL(syscall)(SYS_fstat, folder, found);
    if (result == 0 && shared) move_file_times(&found->st_mtim, &found->st_ctim);
    return result;
}

#ifdef STATX_MTIME
/* What the `stat` command calls. */
int statx(int folder, const char *path, int flags, unsigned wanted, struct statx *found) {
    int result = REAL(statx)(folder, path, flags, shared ? wanted | STATX_CTIME : wanted, found);
    if (result || !shared) return result;
    struct timespec modified = {found->stx_mtime.tv_sec, found->stx_mtime.tv_nsec};
    struct timespec changed = {found->stx_ctime.tv_sec, found->stx_ctime.tv_nsec};
    move_file_times(&modified, &changed);
    found->stx_mtime.tv_sec = modified.tv_sec, found->stx_mtime.tv_nsec = modified.tv_nsec;
    found->stx_ctime.tv_sec = changed.tv_sec, found->stx_ctime.tv_nsec = changed.tv_nsec;
    return 0;
}
#endif

/* Each has four names: with and without 64, and as programs built before glibc 2.33 call it. */
#define NAMED(name, body, ...) \
    int job_##name(__VA_ARGS__) __asm__(#name); \
    int job_##name(__VA_ARGS__) { return body; }
#define STAT(name, old_name, body, ...) \
    NAMED(name, body, __VA_ARGS__) \
    NAMED(name##64, body, __VA_ARGS__) \
    NAMED(old_name, body, __attribute__((unused)) int version, __VA_ARGS__) \
    NAMED(old_name##64, body, __attribute__((unused)) int version, __VA_ARGS__)

STAT(stat, __xstat, stat_at(AT_FDCWD, path, found, 0), const char *path, struct stat *found)
STAT(
    lstat, __lxstat, stat_at(AT_FDCWD, path, found, AT_SYMLINK_NOFOLLOW), const char *path,
    struct stat *found)
STAT(fstat, __fxstat, stat_at(fd, NULL, found, 0), int fd, struct stat *found)
STAT(
    fstatat, __fxstatat, stat_at(folder, path, found, flags), int folder, const char *path,
    struct stat *found, int flags)

/* ---- For hangsim's Python ---- */

/* Puts the process on the clock in this file. */
void hangsim_join(const char *path) {
    int fd = shared ? -1 : open(path, O_RDWR | O_CLOEXEC);
    if (fd < 0) return;
    void *memory = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    close(fd);
    if (memory == MAP_FAILED) return;
    /* These find libc's functions, which a handler could not. */
    real_time(CLOCK_MONOTONIC);
    own_tid();
    sigaction(KICK, &(struct sigaction){.sa_handler = on_kick, .sa_flags = SA_RESTART}, NULL);
    pthread_key_create(&slot_key, release_slot);
    pthread_atfork(NULL, NULL, forget_slots);
    shared = memory;
}

__attribute__((constructor)) static void join_at_start(void) {
    const char *path = getenv("HANGSIM_CLOCK");
    if (path) hangsim_join(path);
}

/* Until then, the calling thread's short waits only watch. Returns the time that it replaces. */
ns hangsim_watch(ns until) {
    ns earlier = watches_until;
    watches_until = until;
    return earlier;
}
