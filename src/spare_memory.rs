//! How much more memory this process can take, by its machine, its cgroups and its own limits.

use std::fs::read_to_string;
use std::path::Path;

/// The names in one version of the cgroup file system.
struct Cgroups {
    controller: &'static str,
    mount: &'static str,
    limits: &'static [&'static str],
    usage: &'static str,
    /// Lines of `memory.stat` that count cached files, which the kernel drops when it needs the room.
    cached: [&'static str; 2],
}

const VERSIONS: [Cgroups; 2] = [
    Cgroups {
        controller: "",
        mount: "sys/fs/cgroup",
        limits: &["memory.max", "memory.high"],
        usage: "memory.current",
        cached: ["active_file", "inactive_file"],
    },
    Cgroups {
        controller: "memory",
        mount: "sys/fs/cgroup/memory",
        limits: &["memory.limit_in_bytes"],
        usage: "memory.usage_in_bytes",
        cached: ["total_active_file", "total_inactive_file"],
    },
];

/// `None` where the system does not say.
pub(crate) fn spare_memory() -> Option<usize> {
    spare_under(Path::new("/"))
}

fn spare_under(root: &Path) -> Option<usize> {
    let [machine, limits, status, groups] = ["meminfo", "self/limits", "self/status", "self/cgroup"]
        .map(|name| read_to_string(root.join("proc").join(name)).unwrap_or_default());
    let kibibytes = |text: &str, key| Some(number_after(text, key)?.saturating_mul(1024));
    let own_limits = [("Max address space", "VmSize:"), ("Max data size", "VmData:")]
        .map(|(limit, usage)| Some(number_after(&limits, limit)?.saturating_sub(kibibytes(&status, usage)?)));
    let cgroups = VERSIONS.iter().map(|version| version.spare(root, &groups));
    [kibibytes(&machine, "MemAvailable:")].into_iter().chain(own_limits).chain(cgroups).flatten().min()
}

/// The first word after `key` at the start of a line. "max" and "unlimited" are no numbers, and so no limits.
fn number_after(text: &str, key: &str) -> Option<usize> {
    text.lines().find_map(|line| line.strip_prefix(key))?.split_whitespace().next()?.parse().ok()
}

impl Cgroups {
    /// The least that the process's group or any above it has left. A container sees its own group at the mount.
    fn spare(&self, root: &Path, groups: &str) -> Option<usize> {
        let mut memberships = groups.lines().filter_map(|line| line.split_once(':')?.1.split_once(':'));
        let (_, group) = memberships.find(|(names, _)| names.split(',').any(|name| name == self.controller))?;
        let folders = Path::new(group.trim_start_matches('/')).ancestors();
        folders.filter_map(|folder| self.spare_in(&root.join(self.mount).join(folder))).min()
    }

    fn spare_in(&self, folder: &Path) -> Option<usize> {
        let read = |file: &str, key: &str| number_after(&read_to_string(folder.join(file)).ok()?, key);
        let limit = self.limits.iter().filter_map(|file| read(file, "")).min()?;
        let cached = self.cached.iter().filter_map(|key| read("memory.stat", key)).sum();
        Some(limit.saturating_sub(read(self.usage, "").unwrap_or(0).saturating_sub(cached)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tightest_limit_counts() {
        let root = tempfile::tempdir().unwrap();
        let spare_with = |files: &[(&str, &str)]| {
            for (name, text) in files {
                let path = root.path().join(name);
                std::fs::create_dir_all(path.parent().unwrap()).unwrap();
                std::fs::write(path, text).unwrap();
            }
            spare_under(root.path())
        };
        assert_eq!(spare_with(&[]), None);
        assert_eq!(spare_with(&[("proc/meminfo", "MemTotal: 900 kB\nMemAvailable:   100 kB\n")]), Some(102_400));
        let above = [
            ("proc/self/cgroup", "4:cpu,memory:/docker/hidden\n0::/jobs/one\n"),
            ("sys/fs/cgroup/jobs/one/memory.max", "max\n"),
            ("sys/fs/cgroup/jobs/memory.max", "90000\n"),
            ("sys/fs/cgroup/jobs/memory.current", "50000\n"),
            ("sys/fs/cgroup/jobs/memory.stat", "anon 20000\ninactive_file 20000\nactive_file 10000\n"),
        ];
        assert_eq!(spare_with(&above), Some(70_000));
        assert_eq!(spare_with(&[("sys/fs/cgroup/memory/memory.limit_in_bytes", "60000\n")]), Some(60_000));
        let own = [
            (
                "proc/self/limits",
                "Max data size  unlimited  unlimited  bytes\nMax address space  51024  99999  bytes\n",
            ),
            ("proc/self/status", "VmSize:\t 1 kB\nVmData:\t 1 kB\n"),
        ];
        assert_eq!(spare_with(&own), Some(50_000));
    }
}
