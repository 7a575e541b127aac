//! Several ranks give the bytes of one. Here they are threads on the CPU, with channels for a link.

use super::fixture::{Fixture, Results};
use crate::error::Result;
use crate::runtime::backend::{Backend, View};
use crate::runtime::cuda::{self, NcclLink};
use crate::runtime::executor::Unobserved;
use crate::runtime::link::Link;
use crate::runtime::reader::Io;
use crate::runtime::rendezvous::Meeting;
use crate::runtime::testing::gpu;
use crate::testing::allocations::{COUNT, IS_COUNTING, own_hot_threads, share_hot_threads};
use crate::testing::checks::skip;
use crate::weights::tiny;
use h3run_plan::*;
use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Condvar, Mutex};
use std::thread;
use std::time::Duration;

/// What is on its way from one rank to another.
type Mail = BTreeMap<[u32; 2], VecDeque<Vec<u8>>>;

struct Channels {
    rank: u32,
    shared: Arc<(Mutex<Mail>, Condvar)>,
}

impl Link for Channels {
    fn exchange(&self, backend: &mut dyn Backend, transfers: &mut dyn Iterator<Item = Transfer<View>>) -> Result {
        let (mail, has_come) = &*self.shared;
        let (sends, receives): (Vec<_>, Vec<_>) = transfers.partition(|transfer| transfer.direction == Direction::Send);
        for Transfer { peer, tensor, .. } in sends {
            let mut bytes = vec![0; tensor.shape.extent_bytes() as usize];
            backend.download(tensor.offset_bytes, &mut bytes)?;
            mail.lock().unwrap().entry([self.rank, peer]).or_default().push_back(bytes);
            has_come.notify_all();
        }
        receives.into_iter().try_for_each(|Transfer { peer, tensor, .. }| {
            let is_empty = |mail: &mut Mail| mail.entry([peer, self.rank]).or_default().is_empty();
            let (mut mail, _) =
                has_come.wait_timeout_while(mail.lock().unwrap(), Duration::from_secs(300), is_empty).unwrap();
            backend.upload(tensor.offset_bytes, &mail.get_mut(&[peer, self.rank]).unwrap().pop_front().unwrap())
        })
    }

    fn check(&self) -> Result {
        Ok(())
    }
}

/// The leader's results.
fn run(model: &Model, items: &[Condition], target: Target, count: u32) -> Results {
    let (shared, _threads) = (Arc::default(), share_hot_threads());
    let of_rank = |ranks: Ranks| {
        let mut fixture = Fixture::of(None, model, items.into(), 56, |model, request| {
            trace(model, request, Target { ranks, ..target })
        });
        fixture.link = Some(Box::new(Channels { rank: ranks.rank, shared: Arc::clone(&shared) }));
        let mut results = Results::default();
        fixture.try_run(&fixture.planned(), Residency::streamed, Io::Direct, &Unobserved, &mut results).unwrap();
        results
    };
    thread::scope(|scope| {
        let threads = Vec::from_iter(Ranks { rank: 0, count }.all().map(|ranks| scope.spawn(move || of_rank(ranks))));
        Vec::from_iter(threads.into_iter().map(|thread| thread.join().unwrap())).remove(0)
    })
}

fn gives_the_bytes_of_one(change: impl Fn(&mut Model), items: &[Condition], sol: Option<Sol>) {
    let mut model = tiny::model();
    (model.transformer.num_attention_heads, model.transformer.num_layers) = (6, 2);
    change(&mut model);
    let target = Target { chunk_rows: 24, batch_tiles: 1, sol, ..Target::new(Device::Cpu) };
    let alone = run(&model, items, target, 1);
    assert!(alone.0.iter().any(|(output, _)| *output == Output::Frames));
    for count in [2, 3, 6] {
        assert!(run(&model, items, target, count) == alone, "with {count} ranks");
    }
}

#[test]
fn ranks_give_the_bytes_of_one_with_references() {
    let footage = Some(Footage { size: [32, 64], frames: 22 });
    gives_the_bytes_of_one(|_| (), &[Condition { role: Role::Reference, footage, sound_latents: 3 }], None);
}

#[test]
fn ranks_give_the_bytes_of_one_on_fasth3() {
    gives_the_bytes_of_one(|model| model.variant.sparsity = Some(0.5), &[], None);
}

#[test]
fn ranks_give_the_bytes_of_one_with_every_shortcut() {
    gives_the_bytes_of_one(
        |model| model.variant.has_light_decoder = true,
        &[],
        Some(Sol { min_rows: 0, ..Sol::USUAL }),
    );
}

/// One rank sends to itself, since a process can be only one.
#[test]
fn cuda_an_exchange_through_nccl_allocates_nothing() {
    let Some(gpu) = gpu() else { return };
    if let Err(error) = cuda::libraries::nccl() {
        return skip("nccl", &error.to_string());
    }
    let (addresses, timeout) = (vec![([127, 0, 0, 1], 0).into()], Duration::from_secs(60));
    let meeting = Meeting { ranks: Ranks::ONE, addresses, timeout };
    let link = NcclLink::join(&gpu, &meeting, Default::default(), timeout, Default::default()).unwrap();
    let (mut opened, _threads) =
        (cuda::open(&gpu, &Default::default(), 2 << 20, 0..1 << 20).unwrap(), own_hot_threads());
    let [from, to] = [0, 256].map(|offset_bytes| View { offset_bytes, shape: Shape::dense(DType::U8, 1, 4) });
    let (backend, mut received) = (opened.backend.as_mut(), [0; 4]);
    backend.upload(from.offset_bytes, &[1, 2, 3, 4]).unwrap();
    let exchange = || {
        COUNT.store(0, SeqCst);
        IS_COUNTING.store(true, SeqCst);
        let result = link.exchange(backend, &mut [Transfer::send(0, from), Transfer::receive(0, to)].into_iter());
        let result = result.and_then(|()| link.check());
        IS_COUNTING.store(false, SeqCst);
        result
    };
    let hot_thread = thread::Builder::new().name("h3run-executor".into());
    thread::scope(|scope| hot_thread.spawn_scoped(scope, exchange).unwrap().join().unwrap()).unwrap();
    backend.download(to.offset_bytes, &mut received).unwrap();
    assert_eq!((received, COUNT.load(SeqCst)), ([1, 2, 3, 4], 0));
}
