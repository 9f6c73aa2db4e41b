//! How much memory this process may use, page cache included.

use std::path::Path;

/// The machine's memory, or less if a cgroup says so. Unlimited where Linux does not tell.
pub fn memory_limit() -> u64 {
    let read = |path: &Path| std::fs::read_to_string(path).unwrap_or_default();
    let machine = read("/proc/meminfo".as_ref());
    let kibibytes = machine.split_whitespace().nth(1).and_then(|total| total.parse::<u64>().ok());
    let mut limit = kibibytes.map_or(u64::MAX, |total| total << 10);
    for line in read("/proc/self/cgroup".as_ref()).lines() {
        let (root, file, group) = match line.splitn(3, ':').collect::<Vec<_>>()[..] {
            [_, "", group] => ("/sys/fs/cgroup", "memory.max", group),
            [_, "memory", group] => ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", group),
            _ => continue,
        };
        for group in Path::new(group.trim_start_matches('/')).ancestors() {
            let own = read(&Path::new(root).join(group).join(file));
            limit = limit.min(own.trim().parse().unwrap_or(u64::MAX));
        }
    }
    limit
}
