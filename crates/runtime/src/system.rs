//! What the operating system says about memory.

/// In bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct System {
    /// What could still be taken without swapping.
    pub available: u64,
    /// What is left under the tightest cgroup limit.
    pub cgroup_room: Option<u64>,
    /// What this process holds now.
    pub resident: u64,
}

#[cfg(target_os = "linux")]
pub use linux::measure;
#[cfg(target_os = "macos")]
pub use macos::measure;

#[cfg(not(any(target_os = "linux", target_os = "macos")))]
pub fn measure() -> Option<System> {
    None
}

/// Hands the heap's free pages back. glibc keeps them, and other allocators need no telling.
pub fn trim_heap() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: it only releases memory that is not allocated.
    unsafe {
        libc::malloc_trim(0);
    }
}

#[cfg(target_os = "linux")]
mod linux {
    use super::System;
    use std::fs::read_to_string;
    use std::path::Path;

    pub fn measure() -> Option<System> {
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

    pub fn measure() -> Option<System> {
        Some(System { available: available()?, cgroup_room: None, resident: footprint()? })
    }

    /// What Activity Monitor counts as free or as cached files.
    #[expect(deprecated, reason = "libc points to a crate for this one call")]
    fn available() -> Option<u64> {
        let mut words = libc::HOST_VM_INFO64_COUNT;
        // SAFETY: all zeros are valid statistics, and the kernel writes at most `words` of them.
        // It counts in its own pages, whose size is set before `main`.
        let (status, pages, page_bytes) = unsafe {
            let mut pages: libc::vm_statistics64 = std::mem::zeroed();
            let (host, out) = (libc::mach_host_self(), (&raw mut pages).cast());
            let status = libc::host_statistics64(host, libc::HOST_VM_INFO64, out, &mut words);
            (status, pages, libc::vm_page_size as u64)
        };
        // Speculative pages count both as free and as file-backed.
        let free = pages.free_count.saturating_sub(pages.speculative_count);
        let counts = [free, pages.external_page_count, pages.purgeable_count].map(u64::from);
        (status == libc::KERN_SUCCESS).then(|| counts.iter().sum::<u64>() * page_bytes)
    }

    /// It includes Metal's buffers, and falls again when they are freed.
    fn footprint() -> Option<u64> {
        // SAFETY: all zeros are a valid record, and the kernel writes one of the version asked for.
        let (status, usage) = unsafe {
            let mut usage: libc::rusage_info_v0 = std::mem::zeroed();
            let out = (&raw mut usage).cast();
            (libc::proc_pid_rusage(libc::getpid(), libc::RUSAGE_INFO_V0, out), usage)
        };
        (status == 0).then_some(usage.ri_phys_footprint)
    }
}
