//! Threads that share out the tasks of one operation after another.
//!
//! A decode step hands over a thousand times, so a worker spins between jobs. It soon parks, so
//! an idle engine costs nothing. A job never waits for a worker that has taken none of its tasks.

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

/// Longer than the serial stretches of a step, and about what a few wake-ups cost.
const SPIN: Duration = Duration::from_micros(100);

/// Longer than a GPU takes between the jobs that it hands over, even from one token to the next.
const LINGER: Duration = Duration::from_millis(5);

/// Runs some tasks on the thread with the given number.
type Work<'a> = dyn Fn(Range<usize>, usize) + Sync + 'a;

struct Job<'a> {
    tasks: usize,
    work: &'a Work<'a>,
}

#[derive(Default)]
#[repr(align(128))]
struct Board {
    /// The current job, which lives until `unfinished` is zero.
    job: AtomicPtr<()>,
    unclaimed: AtomicUsize,
    unfinished: AtomicUsize,
    sleepers: AtomicUsize,
    threads: usize,
    lingering: AtomicBool,
    closed: AtomicBool,
    panicked: AtomicBool,
}

impl Board {
    /// Large shares first, so that threads stream through memory; small ones last, so that they
    /// finish together.
    fn share(&self, unclaimed: usize) -> usize {
        unclaimed.div_ceil(2 * self.threads)
    }

    fn help(&self, thread: usize) {
        let claim = |left| (left > 0).then(|| left - self.share(left));
        while let Ok(left) = self.unclaimed.fetch_update(Acquire, Relaxed, claim) {
            // SAFETY: the job was posted before its tasks, and outlives the ones just claimed.
            let job = unsafe { &*self.job.load(Relaxed).cast::<Job>() };
            let (first, count) = (job.tasks - left, self.share(left));
            let work = AssertUnwindSafe(|| (job.work)(first..first + count, thread));
            if catch_unwind(work).is_err() {
                self.panicked.store(true, Relaxed);
            }
            self.unfinished.fetch_sub(count, Release);
        }
    }

    /// Whether one came before it was time to park.
    fn await_job(&self) -> bool {
        let mut waited = Duration::ZERO;
        while !spin_until(|| self.unclaimed.load(Relaxed) > 0) {
            waited += SPIN;
            if waited >= LINGER || !self.lingering.load(Relaxed) {
                return false;
            }
            thread::yield_now();
        }
        true
    }

    fn serve(&self, thread: usize) {
        while !self.closed.load(Acquire) {
            self.help(thread);
            if !self.await_job() {
                self.sleepers.fetch_add(1, SeqCst);
                if self.unclaimed.load(SeqCst) == 0 {
                    thread::park();
                }
                self.sleepers.fetch_sub(1, SeqCst);
            }
        }
    }
}

/// Whether `ready` came true within [`SPIN`].
fn spin_until(ready: impl Fn() -> bool) -> bool {
    let mut start = None;
    loop {
        for _ in 0..64 {
            if ready() {
                return true;
            }
            std::hint::spin_loop();
        }
        if start.get_or_insert_with(Instant::now).elapsed() > SPIN {
            return false;
        }
    }
}

pub struct Pool {
    board: Arc<Board>,
    workers: Vec<JoinHandle<()>>,
}

impl Pool {
    /// The caller of [`Pool::run`] counts as the first of `threads`.
    pub fn new(threads: usize) -> std::io::Result<Self> {
        let board = Arc::new(Board {
            threads,
            ..Board::default()
        });
        let workers = Vec::new();
        let mut pool = Self { board, workers };
        for number in 1..threads {
            let board = pool.board.clone();
            let builder = thread::Builder::new().name(format!("rorqual-cpu-{number}"));
            pool.workers
                .push(builder.spawn(move || board.serve(number))?);
        }
        Ok(pool)
    }

    pub fn threads(&self) -> usize {
        self.board.threads
    }

    /// From now on, workers stay awake through the gaps that another device leaves between jobs.
    pub fn linger(&self) {
        self.board.lingering.store(true, Relaxed);
    }

    /// Runs each of `tasks` once, in runs of neighbours, and returns when all are done.
    pub fn run(&mut self, tasks: usize, work: &Work) {
        if tasks == 0 {
            return;
        }
        if tasks == 1 || self.workers.is_empty() {
            return work(0..tasks, 0);
        }
        let (board, job) = (&*self.board, Job { tasks, work });
        board.job.store((&raw const job).cast_mut().cast(), Relaxed);
        board.unfinished.store(tasks, Relaxed);
        board.unclaimed.store(tasks, SeqCst);
        if board.sleepers.load(SeqCst) > 0 {
            self.wake();
        }
        board.help(0);
        let finished = || board.unfinished.load(Acquire) == 0;
        while !spin_until(finished) {
            // The straggler may be waiting for this very core.
            thread::yield_now();
        }
        assert!(!board.panicked.swap(false, Relaxed), "a task panicked");
    }

    fn wake(&self) {
        for worker in &self.workers {
            worker.thread().unpark();
        }
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.board.closed.store(true, Release);
        self.wake();
        for worker in self.workers.drain(..) {
            // Workers catch the panics of their tasks, so there is nothing to report.
            let _ = worker.join();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_task_runs_once_whether_workers_spin_or_sleep() {
        let mut pool = Pool::new(4).unwrap();
        for tasks in 0..300 {
            let runs: Vec<AtomicUsize> = (0..tasks).map(|_| AtomicUsize::new(0)).collect();
            pool.run(tasks, &|share, thread| {
                assert!(thread < 4);
                for count in &runs[share] {
                    count.fetch_add(1, Relaxed);
                }
            });
            assert!(runs.iter().all(|count| count.load(Relaxed) == 1));
            if tasks % 50 == 0 {
                thread::sleep(10 * SPIN);
            }
        }
    }

    #[test]
    fn a_panic_reaches_the_caller_and_the_pool_lives_on() {
        let mut pool = Pool::new(3).unwrap();
        let fail = AssertUnwindSafe(|| pool.run(64, &|share, _| assert!(!share.contains(&63))));
        assert!(catch_unwind(fail).is_err());
        let done = AtomicUsize::new(0);
        pool.run(64, &|share, _| _ = done.fetch_add(share.len(), Relaxed));
        assert_eq!(done.into_inner(), 64);
    }
}
