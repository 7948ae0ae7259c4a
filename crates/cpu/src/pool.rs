//! Threads that share out the tasks of one operation after another.
//!
//! A decode step hands over a thousand times, so a worker spins between jobs. It soon parks, so
//! an idle engine costs nothing. A job never waits for a worker that has taken none of its tasks.
//!
//! Each thread starts with a stretch of neighbouring tasks and works through it in order, so what
//! it prefetches past the end of one task is what it needs next. Then it takes from the far ends
//! of the others' stretches.

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize, fence};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

/// Longer than the serial stretches of a step, and about what a few wake-ups cost.
const SPIN: Duration = Duration::from_micros(100);

/// Longer than a GPU takes between the jobs that it hands over, even from one token to the next.
const LINGER: Duration = Duration::from_millis(5);

/// Runs some tasks on the thread with the given number.
type Work<'a> = dyn Fn(Range<usize>, usize) + Sync + 'a;

/// Tasks that no thread has claimed: the first in the low half, and the end in the high.
#[derive(Default)]
#[repr(align(128))]
struct Stretch(AtomicU64);

impl Stretch {
    fn encode(tasks: Range<usize>) -> u64 {
        (tasks.end as u64) << 32 | tasks.start as u64
    }

    fn decode(both: u64) -> Range<usize> {
        both as u32 as usize..(both >> 32) as usize
    }

    fn is_empty(&self) -> bool {
        Self::decode(self.0.load(SeqCst)).is_empty()
    }

    /// Half of what is left: few claims are made, and the last are small, so that threads finish
    /// together.
    fn claim(&self, from_front: bool) -> Option<Range<usize>> {
        let split = |both| {
            let Range { start, end } = Self::decode(both);
            let count = (end - start).div_ceil(2);
            (count > 0).then(|| match from_front {
                true => (start..start + count, start + count..end),
                false => (end - count..end, start..end - count),
            })
        };
        let take = |both| split(both).map(|(_, left)| Self::encode(left));
        let before = self.0.try_update(Acquire, Relaxed, take).ok()?;
        split(before).map(|(claimed, _)| claimed)
    }
}

#[derive(Default)]
#[repr(align(128))]
struct Board {
    /// Points to the current job's `&Work`, which lives until `unfinished` is zero.
    job: AtomicPtr<()>,
    /// One for each thread.
    stretches: Box<[Stretch]>,
    sleepers: AtomicUsize,
    lingering: AtomicBool,
    closed: AtomicBool,
    panicked: AtomicBool,
    unfinished: Counter,
}

/// In a cache line of its own.
#[derive(Default)]
#[repr(align(128))]
struct Counter(AtomicUsize);

impl Board {
    fn help(&self, thread: usize) {
        let mut done = 0;
        for owner in (thread..self.stretches.len()).chain(0..thread) {
            while let Some(tasks) = self.stretches[owner].claim(owner == thread) {
                // SAFETY: the job was posted before its tasks, and outlives the ones just claimed.
                let work = unsafe { *self.job.load(Relaxed).cast::<&Work>() };
                done += tasks.len();
                if catch_unwind(AssertUnwindSafe(|| work(tasks, thread))).is_err() {
                    self.panicked.store(true, Relaxed);
                }
            }
        }
        if done > 0 {
            self.unfinished.0.fetch_sub(done, Release);
        }
    }

    /// Whether one came before it was time to park.
    fn await_job(&self, thread: usize) -> bool {
        let mut waited = Duration::ZERO;
        while !spin_until(|| !self.stretches[thread].is_empty()) {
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
            if !self.await_job(thread) {
                self.sleepers.fetch_add(1, SeqCst);
                if self.stretches[thread].is_empty() {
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
            stretches: (0..threads.max(1)).map(|_| Stretch::default()).collect(),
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
        self.board.stretches.len()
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
        assert!(u32::try_from(tasks).is_ok(), "too many tasks");
        let (board, threads) = (&*self.board, self.threads());
        board
            .job
            .store((&raw const work).cast_mut().cast(), Relaxed);
        board.unfinished.0.store(tasks, Relaxed);
        let edge = |thread: usize| (tasks * thread).div_ceil(threads);
        for (thread, stretch) in board.stretches.iter().enumerate() {
            stretch
                .0
                .store(Stretch::encode(edge(thread)..edge(thread + 1)), Release);
        }
        // A worker that is about to park either sees its tasks or is seen here.
        fence(SeqCst);
        if board.sleepers.load(SeqCst) > 0 {
            self.wake();
        }
        board.help(0);
        let finished = || board.unfinished.0.load(Acquire) == 0;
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
            let runs = Vec::from_fn(tasks, |_| AtomicUsize::new(0));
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
    fn others_take_over_the_stretch_of_a_thread_that_is_held_up() {
        let mut pool = Pool::new(3).unwrap();
        let done = AtomicUsize::new(0);
        pool.run(90, &|share, _| {
            done.fetch_add(share.len(), Relaxed);
            while share.contains(&0) && done.load(Relaxed) < 90 {
                thread::yield_now();
            }
        });
        assert_eq!(done.into_inner(), 90);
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
