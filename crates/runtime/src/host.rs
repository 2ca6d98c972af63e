//! The owner of the device and of the memory that models share.

use crate::budget::{Budget, Ceiling, Limit, Sizing, most_of};
use crate::fit::{Breakdown, Demand, Excess, Fit, FitError, Footprint};
use crate::ledger::{Ledger, Reservation};
use crate::processor::{DeviceOptions, Processor};
use crate::system;
use crate::turns::{InTurn, Seat, Turns};
use kiln_engine::{Drafter, Engine, HeadDrafter, ModelDrafter, NgramDrafter, StartError, Stopped};
use kiln_program::{Capacity, Device, DeviceMemory, Limits, LoadProgress, Network};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, OnceLock, PoisonError};

/// Thread stacks, code that has not run yet, prompts on their way in, and the allocator's slack.
const WORKING_BYTES: u64 = 40_000_000;

/// A ceiling is on the whole process, so the models of all its hosts are in one ledger.
static MODELS: LazyLock<Ledger> = LazyLock::new(|| Ledger::new(u64::MAX));

/// What the process held when a host last found it with no model.
static BARE_PROCESS_BYTES: AtomicU64 = AtomicU64::new(0);

#[derive(Clone, Debug)]
pub struct HostOptions {
    pub device: DeviceOptions,
    pub ceiling: Option<u64>,
    /// The share of the ceiling that is kept for requests, which have ledgers of that size.
    pub request_bytes: u64,
    /// What that share would be under another ceiling.
    pub request_bytes_under: fn(u64) -> u64,
    pub sizing: Sizing,
}

pub struct Host {
    options: HostOptions,
    processor: Processor,
    /// For the models that the GPU cannot run.
    cpu: OnceLock<Processor>,
    /// The memory of a device that has its own.
    on_device: Ledger,
    bare_process_bytes: u64,
    turns: Arc<Turns>,
    loading: Mutex<()>,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Device(#[from] kiln_program::Error),
    #[error("needs {} bytes, and has {}", .0.needed, .0.ceiling.bytes)]
    TooLarge(Excess),
    #[error(transparent)]
    Engine(#[from] StartError),
}

/// How a model would be loaded. It holds nothing yet.
#[derive(Clone)]
pub struct Plan {
    pub processor: Processor,
    pub limits: Limits,
    pub breakdown: Breakdown,
    capacities: Vec<Capacity>,
    engine: kiln_engine::Options,
}

/// A plan's bytes, held until everything that was loaded into them is gone.
pub struct Room {
    device: Arc<dyn Device>,
    _reserved: [Reservation; 2],
}

/// What drafts tokens for an engine.
pub enum Drafting {
    Off,
    Ngram,
    /// The network's own draft head, alone or beside the lookup.
    Head {
        with_lookup: bool,
    },
    Model(Network),
    /// Makes a drafter that needs no memory to speak of.
    Given(Box<dyn Fn() -> Box<dyn Drafter> + Send + Sync>),
}

impl Host {
    pub fn open(options: HostOptions) -> Result<Self, kiln_program::Error> {
        let processor = Processor::open(&options.device)?;
        if MODELS.reserved() == 0 {
            let resident = system::measure().map_or(0, |system| system.resident);
            BARE_PROCESS_BYTES.store(resident, Ordering::Relaxed);
        }
        let on_device = match processor.memory {
            DeviceMemory::Dedicated { free } => most_of(free),
            DeviceMemory::Shared { .. } => 0,
        };
        Ok(Self {
            processor,
            cpu: OnceLock::new(),
            on_device: Ledger::new(on_device),
            bare_process_bytes: BARE_PROCESS_BYTES.load(Ordering::Relaxed),
            turns: Arc::default(),
            loading: Mutex::default(),
            options,
        })
    }

    pub fn processor(&self) -> &Processor {
        &self.processor
    }

    /// The CPU, if it may take over a model for which `processor` gave that error.
    pub fn fallback(&self, processor: &Processor, error: &Error) -> Option<Processor> {
        let Error::Device(kiln_program::Error::Unsupported(cause)) = error else { return None };
        let cpu = processor
            .provisional
            .then(|| self.cpu.get_or_init(|| Processor::cpu(&self.options.device)).clone());
        Some(cpu?.because(&format!("the GPU cannot run this model: {cause}")))
    }

    /// What the loaded models hold.
    pub fn loaded(&self) -> Footprint {
        Footprint { bytes: MODELS.reserved(), on_device: self.on_device.reserved() }
    }

    /// Unless the caller chose it, it follows what the rest of the machine takes.
    pub fn ceiling(&self) -> Ceiling {
        self.budget(&self.processor, Footprint::default()).ceiling
    }

    /// The most that the process holds with the models that it has now.
    pub fn planned_bytes(&self) -> u64 {
        let Budget { process, beside, .. } = self.budget(&self.processor, self.loaded());
        process.saturating_add(beside)
    }

    /// Fails once the device has.
    pub fn health(&self) -> Result<(), Stopped> {
        self.turns.failure.get().map_or(Ok(()), |cause| Err(Stopped::Device(cause.clone())))
    }

    /// Held from before a load is planned until it ends.
    pub fn one_load_at_a_time(&self) -> MutexGuard<'_, ()> {
        self.loading.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Fits a demand into what models of the footprint `beside` would leave.
    pub fn plan(
        &self,
        processor: &Processor,
        demand: &Demand,
        beside: Footprint,
    ) -> Result<Plan, Error> {
        let HostOptions { request_bytes, request_bytes_under, .. } = self.options;
        let requests_under = |ceiling| request_bytes_under(ceiling).max(request_bytes);
        match demand.fit(&*processor.device, &self.budget(processor, beside), &requests_under) {
            Ok(Fit { limits, capacities, breakdown }) => {
                let (processor, engine) = (processor.clone(), demand.engine);
                Ok(Plan { processor, limits, breakdown, capacities, engine })
            }
            Err(FitError::Device(error)) => Err(error.into()),
            Err(FitError::TooLarge(excess)) => Err(Error::TooLarge(excess)),
        }
    }

    /// Whether the plan's bytes would be free beside models of that footprint.
    pub fn has_room(&self, plan: &Plan, beside: Footprint) -> bool {
        let (budget, own) = (self.budget(&plan.processor, beside), plan.breakdown.footprint);
        own.bytes.saturating_add(budget.process).saturating_add(beside.bytes)
            <= budget.ceiling.bytes
            && own.on_device <= budget.device_ceiling.unwrap_or(0)
    }

    /// Takes the plan's bytes, if they are free.
    pub fn reserve(&self, plan: &Plan) -> Result<Room, Error> {
        let (loaded, own) = (self.loaded(), plan.breakdown.footprint);
        let Budget { ceiling, process, .. } = self.budget(&plan.processor, loaded);
        let excess = |needed, ceiling, beside_bytes| {
            let weight_bytes = vec![plan.breakdown.weight_bytes];
            Error::TooLarge(Excess { needed, ceiling, beside_bytes, weight_bytes })
        };
        let in_all = MODELS
            .try_reserve_under(ceiling.bytes.saturating_sub(process), own.bytes)
            .map_err(|_| excess(own.bytes + process + loaded.bytes, ceiling, loaded.bytes))?;
        let on_device = self.on_device.try_reserve(own.on_device).map_err(|_| {
            excess(own.on_device, Ceiling { bytes: self.on_device.free(), limit: Limit::Device }, 0)
        })?;
        Ok(Room { device: plan.processor.device.clone(), _reserved: [in_all, on_device] })
    }

    /// Reads the weights into the room that was reserved for them, and starts their engine.
    pub fn start(
        &self,
        (plan, room): (&Plan, Room),
        network: &Network,
        drafting: &Drafting,
        [disk, draft_disk]: &[Option<kiln_engine::DiskModel>; 2],
        progress: &(dyn Fn(LoadProgress) + Sync),
    ) -> Result<Engine, Error> {
        // Reading a tokenizer leaves several times its size behind.
        system::trim_heap();
        let Plan { processor: Processor { device, .. }, limits, capacities, .. } = plan;
        let (seat, room) = (Seat::new(&self.turns, device), Arc::new(room));
        let load = |network, capacity, rest_ends_turn| {
            device.load(network, limits, capacity, progress).map(|backend| {
                Box::new(InTurn {
                    backend,
                    seat: seat.clone(),
                    rest_ends_turn,
                    _kept: room.clone(),
                })
            })
        };
        let mut drafters: Vec<Box<dyn Drafter>> = Vec::new();
        if matches!(drafting, Drafting::Ngram | Drafting::Head { with_lookup: true }) {
            drafters.push(Box::new(NgramDrafter::default()));
        }
        match drafting {
            Drafting::Off | Drafting::Ngram => {}
            Drafting::Head { .. } => {
                let head = HeadDrafter::new(network, limits, &capacities[0]);
                drafters.extend(head.map(|head| Box::new(head) as _));
            }
            Drafting::Given(make) => drafters.push(make()),
            Drafting::Model(draft) => {
                let (backend, disk) = (load(draft, &capacities[1], false)?, draft_disk.clone());
                let model =
                    ModelDrafter::new(backend, draft, *limits, &capacities[1], network, disk);
                drafters.push(Box::new(model?));
            }
        }
        let (backend, capacity) = (load(network, &capacities[0], true)?, capacities[0].clone());
        Ok(Engine::start(backend, network, *limits, capacity, plan.engine, drafters, disk.clone())?)
    }

    fn budget(&self, processor: &Processor, beside: Footprint) -> Budget {
        let (system, loaded) = (system::measure(), self.loaded());
        let dedicated = matches!(processor.memory, DeviceMemory::Dedicated { .. });
        // A model on the CPU gets none of a card's memory, but what others hold there still counts.
        let memory = match processor.memory {
            DeviceMemory::Shared { .. } if beside.on_device > 0 => {
                DeviceMemory::Dedicated { free: beside.on_device }
            }
            memory => memory,
        };
        let planned =
            (self.bare_process_bytes + WORKING_BYTES).saturating_add(self.options.request_bytes);
        // What the process holds beyond every plan, as its caller's own data may be, counts too.
        let on_host = loaded.bytes.saturating_sub(loaded.on_device);
        let unplanned = system.map_or(0, |system| system.resident.saturating_sub(on_host));
        Budget {
            ceiling: Ceiling::new(system, memory, self.options.ceiling),
            sizing: self.options.sizing,
            device_ceiling: dedicated
                .then(|| self.on_device.capacity().saturating_sub(beside.on_device)),
            process: planned.max(unplanned),
            beside: beside.bytes,
        }
    }
}

impl Drop for Room {
    fn drop(&mut self) {
        // A device that has failed holds nothing more.
        self.device.synchronize().ok();
        system::trim_heap();
    }
}
