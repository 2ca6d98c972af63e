//! The table and its steward over a loader that only counts bytes. Nothing here has a thread: a
//! test steps the steward by hand, and clients also act in the middle of loads and unloads.

use std::collections::VecDeque;
use std::sync::Weak;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

const CEILING: u64 = 100;
const MINUTE: Duration = Duration::from_secs(60);

#[derive(Default)]
struct Fake {
    machine: Mutex<Machine>,
    clients: Mutex<Clients>,
    table: Mutex<Weak<Table<Fake>>>,
}

#[derive(Default)]
struct Machine {
    sizes: Vec<u64>,
    loaded: Vec<usize>,
    broken: Vec<usize>,
    failing: Vec<usize>,
    /// Loads count from 1 up, and unloads from -1 down.
    history: Vec<isize>,
}

#[derive(Default)]
struct Clients {
    script: VecDeque<Action>,
    waiting: Vec<(usize, BoxFuture<'static, Result<Lease<Fake>>>)>,
    running: Vec<Lease<Fake>>,
    refused: Vec<usize>,
    stopped: Vec<usize>,
}

#[derive(Clone, Copy, Debug)]
enum Action {
    Ask(usize),
    Leave(usize),
    Finish(usize),
    Stop(usize),
    Break(usize),
    FailNextLoad(usize),
    Step { minutes: u32 },
}

impl Machine {
    fn used(&self, without: &[usize]) -> u64 {
        self.loaded.iter().filter(|model| !without.contains(model)).map(|&at| self.sizes[at]).sum()
    }
}

impl Loader for Fake {
    type Source = usize;
    type Plan = u64;
    type Model = usize;

    fn plan(&self, &model: &usize, pinned: &[usize]) -> Result<u64> {
        self.act();
        let sizes = &self.machine().sizes;
        let pinned: u64 = pinned.iter().map(|&at| sizes[at]).sum();
        (sizes[model] + pinned <= CEILING).then_some(sizes[model]).ok_or(kiln::Error::Busy.into())
    }

    fn has_room(&self, bytes: &u64, without: &[usize]) -> bool {
        self.machine().used(without) + bytes <= CEILING
    }

    fn load(&self, &model: &usize, bytes: u64) -> Result<usize> {
        self.act();
        let mut machine = self.machine();
        assert!(!machine.loaded.contains(&model), "loaded twice");
        assert!(machine.used(&[]) + bytes <= CEILING, "over the ceiling");
        if machine.failing.extract_if(.., |failing| *failing == model).count() > 0 {
            return Err(kiln::Error::Load("damaged".into()).into());
        }
        machine.loaded.push(model);
        machine.history.push(model as isize + 1);
        Ok(model)
    }

    fn unload(&self, _: &usize, model: usize) {
        self.act();
        let clients = self.clients();
        assert!(clients.running.iter().all(|lease| lease.model != model), "taken while busy");
        let is_pinned = self.table().lock().slots[model].retention == Retention::Pinned;
        assert!(!is_pinned || clients.stopped.contains(&model), "taken while pinned");
        let mut machine = self.machine();
        machine.loaded.retain(|&loaded| loaded != model);
        machine.broken.retain(|&broken| broken != model);
        machine.history.push(-(model as isize) - 1);
    }

    fn is_broken(&self, model: &usize) -> bool {
        self.machine().broken.contains(model)
    }
}

impl Fake {
    fn machine(&self) -> MutexGuard<'_, Machine> {
        self.machine.lock().unwrap()
    }

    fn clients(&self) -> MutexGuard<'_, Clients> {
        self.clients.lock().unwrap()
    }

    fn table(&self) -> Arc<Table<Self>> {
        self.table.lock().unwrap().upgrade().unwrap()
    }

    /// Plays the script up to its next step, and lets those who wait take their answers.
    fn act(&self) {
        let (clients, models) = (&mut *self.clients(), self.machine().sizes.len());
        while let Some(action) =
            clients.script.pop_front_if(|next| !matches!(next, Action::Step { .. }))
        {
            match action {
                Action::Ask(model) => {
                    let model = model % models;
                    clients.waiting.push((model, self.table().lease(ModelId(model)).boxed()));
                }
                Action::Leave(at) if at < clients.waiting.len() => drop(clients.waiting.remove(at)),
                Action::Finish(at) if at < clients.running.len() => {
                    drop(clients.running.remove(at))
                }
                Action::Stop(model) => {
                    clients.stopped.push(model % models);
                    self.table().stop(ModelId(model % models)).now_or_never();
                }
                Action::Break(model) if self.machine().loaded.contains(&model) => {
                    self.machine().broken.push(model);
                }
                Action::FailNextLoad(model) => self.machine().failing.push(model),
                _ => {}
            }
            clients.poll();
        }
        clients.poll();
        assert!(clients.running.iter().all(|lease| self.machine().loaded.contains(&lease.model)));
    }
}

impl Clients {
    fn poll(&mut self) {
        self.waiting.retain_mut(|(model, future)| {
            match future.now_or_never() {
                Some(Ok(lease)) => {
                    assert_eq!(lease.model, *model);
                    self.running.push(lease);
                }
                Some(Err(_)) => self.refused.push(*model),
                None => return true,
            }
            false
        });
    }
}

struct World {
    table: Arc<Table<Fake>>,
    steward: Steward<Fake>,
}

impl World {
    fn new(models: &[(u64, Retention)]) -> Self {
        let table = Table::new(Fake::default());
        *table.loader.table.lock().unwrap() = Arc::downgrade(&table);
        for (model, &(bytes, retention)) in models.iter().enumerate() {
            table.loader.machine().sizes.push(bytes);
            table.add(model, retention, None);
        }
        Self { steward: Steward::new(table.clone()), table }
    }

    fn of_sizes<const N: usize>(sizes: [u64; N]) -> Self {
        Self::new(&sizes.map(|bytes| (bytes, Retention::For(30 * MINUTE))))
    }

    /// Plays the actions, and then lets the steward do all that it can.
    fn play(&mut self, actions: impl IntoIterator<Item = Action>) {
        let fake = &self.table.loader;
        fake.clients().script.extend(actions);
        loop {
            fake.act();
            let Some(Action::Step { minutes }) = fake.clients().script.pop_front() else { break };
            self.steward.step(Instant::now() + minutes * MINUTE);
        }
        let steps = (0..1000).take_while(|_| self.steward.step(Instant::now())).count();
        assert!(steps < 1000, "the steward never rests");
        fake.act();
    }

    fn use_each(&mut self, models: impl IntoIterator<Item = usize>) {
        for model in models {
            self.play([Action::Ask(model)]);
            self.play([Action::Finish(0)]);
        }
    }

    fn history(&self) -> Vec<isize> {
        self.table.loader.machine().history.clone()
    }

    fn running(&self) -> Vec<usize> {
        self.table.loader.clients().running.iter().map(|lease| lease.model).collect()
    }
}

fn action() -> impl Strategy<Value = Action> {
    prop_oneof![
        8 => (0..6usize).prop_map(Action::Ask),
        2 => (0..3usize).prop_map(Action::Leave),
        5 => (0..3usize).prop_map(Action::Finish),
        1 => (0..6usize).prop_map(Action::Stop),
        1 => (0..6usize).prop_map(Action::Break),
        1 => (0..6usize).prop_map(Action::FailNextLoad),
        12 => prop_oneof![9 => Just(0), 1 => Just(60)].prop_map(|minutes| Action::Step { minutes }),
    ]
}

fn model() -> impl Strategy<Value = (u64, Retention)> {
    let retention = prop_oneof![
        1 => Just(Retention::Pinned),
        2 => Just(Retention::UntilNeeded),
        1 => Just(Retention::For(Duration::ZERO)),
        4 => Just(Retention::For(30 * MINUTE)),
    ];
    (5..110u64, retention)
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 1000,
        rng_seed: RngSeed::Fixed(17),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    /// The loader asserts what must never happen. This asserts that nobody waits for ever, while
    /// each request that ends is replaced by a new one for the same model.
    #[test]
    fn no_ceiling_is_passed_no_model_loads_twice_and_nobody_starves(
        models in prop::collection::vec(model(), 1..=6),
        script in prop::collection::vec(action(), 0..120),
    ) {
        let mut world = World::new(&models);
        world.play(script);
        let earlier = world.table.lock().arrivals;
        let still_wait = |world: &World| {
            let state = world.table.lock();
            state.slots.iter().flat_map(|slot| &slot.waiting).any(|&(at, _)| at <= earlier)
        };
        for _ in 0..1000 {
            let Some(&model) = world.running().first().filter(|_| still_wait(&world)) else { break };
            world.play([Action::Ask(model), Action::Finish(0)]);
        }
        prop_assert!(!still_wait(&world));

        while !world.running().is_empty() {
            world.play([Action::Finish(0)]);
        }
        prop_assert!(world.table.loader.clients().waiting.is_empty());
        prop_assert!(world.table.lock().slots.iter().all(|slot| slot.leases == 0 && slot.stopping.is_empty()));
    }
}

#[test]
fn a_model_loads_once_however_many_ask() {
    let mut world = World::of_sizes([60]);
    world.play([Action::Ask(0); 20]);
    assert_eq!((world.history(), world.running().len()), (vec![1], 20));
}

#[test]
fn the_least_recently_used_goes_first_and_before_the_new_one_is_read() {
    let mut world = World::of_sizes([40, 40, 40]);
    world.use_each([0, 1, 0, 2]);
    assert_eq!(world.history(), [1, 2, -2, 3]);
}

#[test]
fn a_small_model_stays_while_large_ones_swap() {
    let mut world = World::of_sizes([10, 80, 80]);
    world.use_each([0, 1, 2, 1]);
    assert_eq!(world.history(), [1, 2, -2, 3, -3, 2]);
}

#[test]
fn an_idle_model_goes_before_a_busy_one() {
    let mut world = World::of_sizes([40, 40, 40]);
    world.play([Action::Ask(0), Action::Ask(1)]);
    world.play([Action::Finish(1), Action::Ask(2)]);
    assert_eq!((world.history(), world.running()), (vec![1, 2, -2, 3], vec![0, 2]));
}

#[test]
fn a_busy_model_drains_for_the_first_in_line_unless_that_one_leaves() {
    let mut world = World::of_sizes([60, 60]);
    for model in [0, 1, 0] {
        world.play([Action::Ask(model)]);
    }
    assert_eq!(world.running(), [0]);
    world.play([Action::Leave(0)]);
    assert_eq!((world.history(), world.running()), (vec![1], vec![0, 0]));
}

#[test]
fn a_failed_load_fails_its_own_requests_and_is_tried_again() {
    let mut world = World::of_sizes([30, 30]);
    world.play([Action::FailNextLoad(0), Action::Ask(0), Action::Ask(1), Action::Ask(0)]);
    assert_eq!(world.table.loader.clients().refused, [0, 0]);
    world.play([Action::Ask(0)]);
    assert_eq!(world.running(), [1, 0]);
}

#[test]
fn only_an_idle_model_with_a_time_expires() {
    let timed = Retention::For(30 * MINUTE);
    let mut world =
        World::new(&[timed, Retention::UntilNeeded, Retention::Pinned, timed].map(|it| (10, it)));
    world.use_each(0..3);
    world.play([Action::Ask(3)]);
    world.play([Action::Step { minutes: 29 }]);
    assert_eq!(world.history(), [1, 2, 3, 4]);
    world.play([Action::Step { minutes: 31 }; 4]);
    assert_eq!(world.history(), [1, 2, 3, 4, -1]);
}
