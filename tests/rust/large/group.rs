//! Ranks as threads of this process.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;

use tenon::{Engine, EngineOptions, Error, ErrorKind, Ranks, Result};

/// Only there so that a rank that is left waiting fails the test.
const PATIENCE: Duration = Duration::from_secs(60);

type Hook = Box<dyn FnMut(usize) -> Result<()> + Send>;

/// One rank's end of the collective.
pub struct Member {
    pub rank: usize,
    pub count: usize,
    outboxes: Vec<mpsc::Sender<Vec<f32>>>,
    inboxes: Mutex<Vec<mpsc::Receiver<Vec<f32>>>>,
    calls: AtomicUsize,
    hook: Mutex<Option<Hook>>,
}

impl Member {
    pub fn all_reduce(&self, values: &mut [f32]) -> Result<()> {
        let call = self.calls.fetch_add(1, Relaxed);
        self.hook.lock().unwrap().as_mut().map_or(Ok(()), |hook| hook(call))?;
        self.outboxes.iter().for_each(|outbox| outbox.send(values.to_vec()).unwrap());
        values.fill(0.0);
        for inbox in &*self.inboxes.lock().unwrap() {
            let part = inbox.recv_timeout(PATIENCE).expect("a rank was left waiting");
            assert_eq!(part.len(), values.len(), "the ranks are in different collectives");
            values.iter_mut().zip(part).for_each(|(sum, value)| *sum += value);
        }
        Ok(())
    }

    pub fn engine(self: &Arc<Self>, options: EngineOptions) -> Engine {
        self.engine_as(self.rank, self.count, options)
    }

    pub fn engine_as(self: &Arc<Self>, rank: usize, count: usize, options: EngineOptions) -> Engine {
        let (member, thread) = (self.clone(), std::thread::current().id());
        let all_reduce = move |values: &mut [f32]| {
            assert_eq!(std::thread::current().id(), thread);
            member.all_reduce(values)
        };
        Engine::with_ranks(options, Ranks::new(rank, count, all_reduce).unwrap()).unwrap()
    }

    pub fn calls(&self) -> usize {
        self.calls.load(Relaxed)
    }

    /// Runs `action` at the start of one collective, after `skipped` others. Its error is the collective's.
    pub fn after(&self, skipped: usize, mut action: impl FnMut() -> Result<()> + Send + 'static) {
        let chosen = self.calls() + skipped;
        *self.hook.lock().unwrap() = Some(Box::new(move |call| if call == chosen { action() } else { Ok(()) }));
    }

    pub fn break_after(&self, skipped: usize) {
        self.after(skipped, || Err(Error::new(ErrorKind::Io, "the cable is cut")));
    }
}

/// Runs `work` on each of `count` ranks, and checks that all made as many collectives.
pub fn on_ranks<T: Send>(count: usize, work: impl Fn(&Arc<Member>) -> T + Sync) -> Vec<T> {
    let mut inboxes: Vec<Vec<_>> = (0..count).map(|_| Vec::new()).collect();
    let connect = |inboxes: &mut Vec<_>| {
        let (sender, receiver) = mpsc::channel();
        inboxes.push(receiver);
        sender
    };
    let outboxes: Vec<Vec<_>> = (0..count).map(|_| inboxes.iter_mut().map(connect).collect()).collect();
    let member = |(rank, (outboxes, inboxes))| {
        let (calls, hook) = Default::default();
        Arc::new(Member { rank, count, outboxes, inboxes: Mutex::new(inboxes), calls, hook })
    };
    let members: Vec<_> = outboxes.into_iter().zip(inboxes).enumerate().map(member).collect();
    let results = std::thread::scope(|scope| {
        let threads: Vec<_> = members.iter().map(|member| scope.spawn(|| work(member))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    });
    assert!(members.iter().all(|member| member.calls() == members[0].calls()));
    results
}
