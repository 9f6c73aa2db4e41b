//! Which process is at the other end of a connection on loopback, from Linux's `/proc`.

use std::fs;

/// The index of the one of `processes` that has connected from `port` to `to_port`.
pub(super) fn caller(port: u16, to_port: u16, processes: &[u32]) -> Option<usize> {
    let (ours, theirs) = (format!(":{port:04X}"), format!(":{to_port:04X}"));
    let sockets = fs::read_to_string("/proc/net/tcp").ok()?;
    let mut rows = sockets.lines().map(|line| Vec::from_iter(line.split_whitespace()));
    let row = rows.find(|row| row[1].ends_with(&ours) && row[2].ends_with(&theirs))?;
    let socket = format!("socket:[{}]", row.get(9)?);
    processes.iter().position(|process| {
        let descriptors =
            fs::read_dir(format!("/proc/{process}/fd")).into_iter().flatten().flatten();
        descriptors.flat_map(|it| fs::read_link(it.path())).any(|it| it.as_os_str() == &*socket)
    })
}
