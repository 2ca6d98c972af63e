//! Keeps a model's buffers wired between turns. macOS unwires those that idle for a second, and the
//! next step then takes several times as long.

use crate::context::Context;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, SyncSender};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

/// After this long the memory is the system's to move again.
const HOLD: Duration = Duration::from_secs(180);
const RENEWAL: Duration = Duration::from_millis(250);

/// A set of buffers that the system can be asked to keep in place.
trait Set {
    fn request(&self);
    fn end(&self);
}

pub struct Residency {
    uses: Option<SyncSender<()>>,
    keeper: Option<JoinHandle<()>>,
}

impl Residency {
    /// Does nothing where the system has no residency sets.
    pub fn new(context: &Context, buffers: Vec<wgpu::Buffer>) -> Self {
        let (context, (uses, used)) = (context.clone(), mpsc::sync_channel(1));
        let work = move || {
            if let Some(set) = system::set_of(&context, &buffers) {
                keep(&set, &used, HOLD, RENEWAL);
            }
        };
        let thread = std::thread::Builder::new().name("kiln-residency".into());
        let keeper = cfg!(target_vendor = "apple").then(|| thread.spawn(work).ok()).flatten();
        Self { uses: Some(uses), keeper }
    }

    pub fn note_use(&self) {
        // A full channel already says so.
        let _ = self.uses.as_ref().map(|uses| uses.try_send(()));
    }
}

/// The memory must be free by the time that another model is granted it.
impl Drop for Residency {
    fn drop(&mut self) {
        self.uses = None;
        let _ = self.keeper.take().map(JoinHandle::join);
    }
}

fn keep(set: &impl Set, uses: &Receiver<()>, hold: Duration, renewal: Duration) {
    while uses.recv().is_ok() {
        let mut used = Instant::now();
        while used.elapsed() < hold {
            set.request();
            match uses.recv_timeout(renewal) {
                Ok(()) => used = Instant::now(),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => break,
            }
        }
        set.end();
    }
}

#[cfg(target_vendor = "apple")]
mod system {
    use super::{Context, Set};
    use objc2::rc::{Retained, autoreleasepool};
    use objc2::runtime::{NSObjectProtocol, ProtocolObject};
    use objc2::{available, sel};
    use objc2_metal::{MTLDevice, MTLResidencySet, MTLResidencySetDescriptor};
    use wgpu::hal::api::Metal;

    type MetalSet = Retained<ProtocolObject<dyn MTLResidencySet>>;

    impl Set for MetalSet {
        fn request(&self) {
            autoreleasepool(|_| self.requestResidency());
        }

        fn end(&self) {
            autoreleasepool(|_| self.endResidency());
        }
    }

    pub fn set_of(context: &Context, buffers: &[wgpu::Buffer]) -> Option<MetalSet> {
        // SAFETY: the handle only makes a set, and is not kept.
        let device = unsafe { context.device.as_hal::<Metal>() }?.raw_device().clone();
        let has_sets = device.respondsToSelector(sel!(newResidencySetWithDescriptor:error:));
        if !available!(macos = 15.0) || !has_sets {
            return None;
        }
        autoreleasepool(|_| {
            let set = device.newResidencySetWithDescriptor_error(&MTLResidencySetDescriptor::new());
            let set = set.inspect_err(|error| tracing::debug!("no residency set: {error}")).ok()?;
            for buffer in buffers {
                // SAFETY: the set only retains the buffer, which the caller keeps for as long.
                let buffer = unsafe { buffer.as_hal::<Metal>() }?;
                set.addAllocation(ProtocolObject::from_ref(buffer.raw_handle()));
            }
            set.commit();
            Some(set)
        })
    }
}

#[cfg(not(target_vendor = "apple"))]
mod system {
    use super::{Context, Set};
    use std::convert::Infallible;

    impl Set for Infallible {
        fn request(&self) {}
        fn end(&self) {}
    }

    pub fn set_of(_: &Context, _: &[wgpu::Buffer]) -> Option<Infallible> {
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    impl Set for mpsc::Sender<&'static str> {
        fn request(&self) {
            self.send("request").unwrap();
        }

        fn end(&self) {
            self.send("end").unwrap();
        }
    }

    #[test]
    fn buffers_are_held_after_each_use_and_then_let_go() {
        let ((uses, used), (set, calls)) = (mpsc::sync_channel(1), mpsc::channel());
        let [hold, renewal] = [200, 20].map(Duration::from_millis);
        let keeper = std::thread::spawn(move || keep(&set, &used, hold, renewal));
        for _ in 0..2 {
            uses.send(()).unwrap();
            assert_eq!(calls.recv(), Ok("request"));
            assert_eq!(calls.iter().find(|&call| call != "request"), Some("end"));
        }
        drop(uses);
        keeper.join().unwrap();
        assert_eq!(calls.iter().next(), None);
    }
}
