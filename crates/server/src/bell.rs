//! Lets the keyspaces' crates wake a task, although they know no runtime.

use std::future::poll_fn;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::{Poll, Wake, Waker};

/// One task waits on it, and its wakers ring it. A ring that comes first is kept.
///
/// A connection looks at its bells several times for each request. Unlike with Tokio's `Notify`, polling the same
/// future again takes no lock. A second task would take the first one's place.
#[derive(Default)]
pub(crate) struct Bell {
    has_rung: AtomicBool,
    listener: Mutex<Option<Waker>>,
}

impl Bell {
    pub(crate) fn waker(self: &Arc<Self>) -> Waker {
        self.clone().into()
    }

    fn listener(&self) -> MutexGuard<'_, Option<Waker>> {
        self.listener.lock().expect("no holder of the lock panics")
    }

    pub(crate) fn rung(&self) -> impl Future<Output = ()> {
        let mut registered: Option<Waker> = None;
        poll_fn(move |context| {
            if !registered.as_ref().is_some_and(|it| it.will_wake(context.waker())) {
                registered = Some(context.waker().clone());
                self.listener().clone_from(&registered);
            }
            match self.has_rung.load(Relaxed) && self.has_rung.swap(false, Acquire) {
                true => Poll::Ready(()),
                false => Poll::Pending,
            }
        })
    }
}

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.has_rung.store(true, Release);
        self.listener().as_ref().inspect(|listener| listener.wake_by_ref());
    }
}
