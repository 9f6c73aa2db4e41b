//! The systems under test, each as three processes on loopback.

mod etcd;
mod hedgerow;
mod valkey;

pub(crate) use self::etcd::{Etcd, EtcdClient};
pub use self::hedgerow::Cluster;
pub(crate) use self::valkey::ValkeyTrio;
