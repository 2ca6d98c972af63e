//! What the operating system says about memory.

/// In bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct System {
    /// What could still be taken without swapping.
    pub available: u64,
    /// What is left under the tightest cgroup limit.
    pub cgroup_room: Option<u64>,
    /// What this process holds now.
    pub resident: u64,
}

#[cfg(target_os = "linux")]
pub(super) use linux::measure;
#[cfg(target_os = "macos")]
pub(super) use macos::measure;

#[cfg(not(any(target_os = "linux", target_os = "macos")))]
pub(super) fn measure() -> Option<System> {
    None
}

#[cfg(target_os = "linux")]
mod linux {
    use super::System;
    use std::fs::read_to_string;
    use std::path::Path;

    pub(in crate::memory) fn measure() -> Option<System> {
        let kilobytes = |path, key| Some(1024 * field(&read_to_string(path).ok()?, key)?);
        let memberships = read_to_string("/proc/self/cgroup").unwrap_or_default();
        Some(System {
            available: kilobytes("/proc/meminfo", "MemAvailable:")?,
            cgroup_room: cgroup_room(Path::new("/sys/fs/cgroup"), &memberships),
            resident: kilobytes("/proc/self/status", "VmRSS:")?,
        })
    }

    /// The number behind `key` at the start of a line.
    fn field(text: &str, key: &str) -> Option<u64> {
        let mut lines = text.lines().map(str::split_whitespace);
        lines.find_map(|mut words| (words.next()? == key).then(|| words.next()?.parse().ok())?)
    }

    /// A limit may be on any ancestor of our group, in either version of cgroups.
    fn cgroup_room(mount: &Path, memberships: &str) -> Option<u64> {
        let room_of = |membership: &str| {
            let (controllers, group) = membership.split_once(':')?.1.split_once(':')?;
            let (root, [limit, usage], prefix) = match controllers {
                "" => (mount.to_owned(), ["memory.max", "memory.current"], ""),
                "memory" => (
                    mount.join("memory"),
                    ["memory.limit_in_bytes", "memory.usage_in_bytes"],
                    "total_",
                ),
                _ => return None,
            };
            let room_at = |group: &Path| {
                let read = |name| read_to_string(root.join(group).join(name)).ok();
                let number = |name| read(name)?.trim().parse::<u64>().ok();
                // The kernel drops cached files, such as the weights, to make room.
                let stat = read("memory.stat").unwrap_or_default();
                let lists = ["active_file", "inactive_file"];
                let files: u64 =
                    lists.iter().filter_map(|l| field(&stat, &format!("{prefix}{l}"))).sum();
                Some(
                    number(limit)?.saturating_sub(number(usage).unwrap_or(0).saturating_sub(files)),
                )
            };
            Path::new(group.trim_start_matches('/')).ancestors().filter_map(room_at).min()
        };
        memberships.lines().filter_map(room_of).min()
    }

    #[cfg(test)]
    mod tests {
        use super::cgroup_room;
        use std::fs;

        #[test]
        fn the_tightest_ancestor_counts_and_cached_files_do_not() {
            let mount = tempfile::tempdir().unwrap();
            for (path, text) in [
                ("pod/memory.max", "1000\n"),
                ("pod/memory.current", "700\n"),
                ("pod/memory.stat", "anon 200\ninactive_file 400\nactive_file 100\n"),
                ("pod/app/memory.max", "max\n"),
                ("memory/memory.limit_in_bytes", "500\n"),
                ("memory/memory.usage_in_bytes", "100\n"),
            ] {
                let path = mount.path().join(path);
                fs::create_dir_all(path.parent().unwrap()).unwrap();
                fs::write(path, text).unwrap();
            }
            assert_eq!(cgroup_room(mount.path(), "0::/pod/app\n"), Some(800));
            assert_eq!(cgroup_room(mount.path(), "5:cpu:/x\n4:memory:/docker/x\n"), Some(400));
            assert_eq!(cgroup_room(mount.path(), "0::/\n"), None);
        }
    }
}

#[cfg(target_os = "macos")]
mod macos {
    use super::System;
    use std::ffi::CStr;
    use std::ptr;

    pub(in crate::memory) fn measure() -> Option<System> {
        // The share that is neither wired nor compressed, as `memory_pressure` prints it.
        let free_percent = sysctl(c"kern.memorystatus_level").unwrap_or(75);
        // SAFETY: all zeros are a valid `rusage`, and `getrusage` writes only to it.
        let usage = unsafe {
            let mut usage: libc::rusage = std::mem::zeroed();
            libc::getrusage(libc::RUSAGE_SELF, &mut usage);
            usage
        };
        let available = sysctl(c"hw.memsize")? / 100 * free_percent;
        Some(System { available, cgroup_room: None, resident: usage.ru_maxrss as u64 })
    }

    /// An integer of 32 or 64 bits; Apple's processors are little-endian.
    fn sysctl(name: &CStr) -> Option<u64> {
        let (mut number, mut size) = (0u64, size_of::<u64>());
        let out = ptr::from_mut(&mut number).cast();
        // SAFETY: the name ends in a NUL, and the kernel writes at most `size` bytes to `out`.
        let status =
            unsafe { libc::sysctlbyname(name.as_ptr(), out, &mut size, ptr::null_mut(), 0) };
        (status == 0).then_some(number)
    }
}
