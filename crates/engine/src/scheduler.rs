//! A generator on a thread of its own.

use std::sync::mpsc::{self, TryRecvError};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;

use crate::generator::Job;
use crate::{Counters, Error, Event, Fit, Generator, Limits, Request, Result, Ticket};

struct Worker {
    jobs: mpsc::Sender<Job>,
    thread: JoinHandle<()>,
}

/// Takes requests from any thread, and runs them together.
pub struct Scheduler {
    worker: Mutex<Option<Worker>>,
    counters: Arc<Mutex<Counters>>,
    /// Each request holds a clone until it ends.
    places: Arc<()>,
    most_requests: usize,
    limits: Limits,
    fit: Fit,
    device: String,
}

/// These locks guard nothing that a panic could leave half changed.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Scheduler {
    /// Loads the weights and prepares every plan, so that no reply waits for either.
    pub fn start(mut generator: Generator) -> Result<Self> {
        generator.prepare()?;
        let engine = generator.engine();
        let (limits, fit, device) = (engine.limits(), engine.fit().clone(), engine.device());
        let most_requests = fit.capacity.sequences.saturating_add(generator.queue());
        let (counters, (jobs, queue)) =
            (Arc::new(Mutex::new(generator.counters())), mpsc::channel());
        let published = counters.clone();
        let thread = std::thread::spawn(move || work(generator, &queue, &published));
        Ok(Self {
            worker: Mutex::new(Some(Worker { jobs, thread })),
            counters,
            places: Arc::default(),
            most_requests,
            limits,
            fit,
            device,
        })
    }

    /// Refuses a request at once, or takes it. `sink` runs between steps, and so must not block.
    pub fn submit(
        &self,
        request: Request,
        sink: impl FnMut(Event) + Send + 'static,
    ) -> Result<Ticket> {
        let place = self.places.clone();
        if Arc::strong_count(&place) - 1 > self.most_requests {
            return Err(Error::Busy(self.most_requests));
        }
        let jobs = lock(&self.worker)
            .as_ref()
            .map(|worker| worker.jobs.clone());
        let jobs = jobs.ok_or(Error::Stopped)?;
        let (mut job, ticket) = Job::new(request, self.limits, Box::new(sink))?;
        job.place = Some(place);
        jobs.send(job).map_err(|_| Error::Stopped)?;
        Ok(ticket)
    }

    pub fn fit(&self) -> &Fit {
        &self.fit
    }

    pub fn limits(&self) -> Limits {
        self.limits
    }

    pub fn vocabulary(&self) -> usize {
        self.limits.vocabulary
    }

    /// Such as `cuda:0 (NVIDIA H200)`.
    pub fn device(&self) -> &str {
        &self.device
    }

    /// As of the last step.
    pub fn counters(&self) -> Counters {
        *lock(&self.counters)
    }

    pub fn is_running(&self) -> bool {
        let worker = lock(&self.worker);
        (worker.as_ref()).is_some_and(|worker| !worker.thread.is_finished())
    }

    /// Ends every request with [`Error::Stopped`] after the present step, and waits until the
    /// work that they have done is on disk.
    pub fn shut_down(&self) {
        let worker = lock(&self.worker).take();
        if let Some(Worker { jobs, thread }) = worker {
            drop(jobs);
            thread.join().ok();
        }
    }
}

impl Drop for Scheduler {
    fn drop(&mut self) {
        self.shut_down();
    }
}

fn work(mut generator: Generator, queue: &mpsc::Receiver<Job>, counters: &Mutex<Counters>) {
    loop {
        let job = match generator.is_idle() {
            true => queue.recv().map_err(TryRecvError::from),
            false => queue.try_recv(),
        };
        match job {
            Ok(job) => generator.enqueue(job),
            Err(TryRecvError::Empty) => generator.step(),
            Err(TryRecvError::Disconnected) => return drop(generator.into_engine()),
        }
        *lock(counters) = generator.counters();
    }
}
