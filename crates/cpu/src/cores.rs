//! How many threads are worth running.

/// The performance cores, within any affinity mask or cgroup quota.
///
/// A second hardware thread of a core adds no vector unit, and an efficiency core would keep the
/// others waiting for its last item of every op.
pub fn default_threads() -> usize {
    let allowed = std::thread::available_parallelism().map_or(1, usize::from);
    system::performance_cores().map_or(allowed, |cores| cores.clamp(1, allowed))
}

/// Asks the system to keep the calling thread off the efficiency cores, where it has a way to.
pub fn prefer_performance_core() {
    #[cfg(target_os = "macos")]
    // SAFETY: the call takes no pointers, and only changes how this thread is scheduled.
    unsafe {
        libc::pthread_set_qos_class_self_np(libc::qos_class_t::QOS_CLASS_USER_INITIATED, 0);
    }
}

#[cfg(target_os = "macos")]
mod system {
    pub fn performance_cores() -> Option<usize> {
        super::count_levels(&sysctl)
    }

    fn sysctl(name: &str) -> Option<Vec<u8>> {
        let (name, mut value) = (std::ffi::CString::new(name).ok()?, vec![0u8; 64]);
        let (out, mut size) = (value.as_mut_ptr().cast(), value.len());
        // SAFETY: the name ends in a zero, and the kernel writes at most `size` bytes.
        let status =
            unsafe { libc::sysctlbyname(name.as_ptr(), out, &mut size, std::ptr::null_mut(), 0) };
        value.truncate(size);
        (status == 0).then_some(value)
    }
}

/// Counts from macOS's `sysctl`. An M5 Pro has two levels of fast cores, and no efficiency cores.
#[cfg(any(target_os = "macos", test))]
fn count_levels(sysctl: &dyn Fn(&str) -> Option<Vec<u8>>) -> Option<usize> {
    let number = |name: &str| Some(u32::from_ne_bytes(sysctl(name)?.try_into().ok()?) as usize);
    let is_fast = |level: &usize| {
        let name = sysctl(&format!("hw.perflevel{level}.name"));
        *level == 0 || name.is_some_and(|name| !name.starts_with(b"Efficiency"))
    };
    let levels = (0..number("hw.nperflevels")?).filter(is_fast);
    levels.map(|level| number(&format!("hw.perflevel{level}.physicalcpu"))).sum()
}

#[test]
fn every_level_of_a_mac_counts_but_its_efficiency_cores() {
    let mac = |levels: [(&str, u32); 2]| {
        count_levels(&|name| {
            let Some(rest) = name.strip_prefix("hw.perflevel") else {
                return Some(2u32.to_ne_bytes().into());
            };
            let (kind, cores) = levels[usize::from(rest.starts_with('1'))];
            Some(if rest.ends_with("name") { kind.into() } else { cores.to_ne_bytes().into() })
        })
    };
    assert_eq!(mac([("Performance\0", 8), ("Efficiency\0", 4)]), Some(8));
    assert_eq!(mac([("Super\0", 6), ("Performance\0", 12)]), Some(18));
}

#[cfg(not(target_os = "macos"))]
mod system {
    use std::collections::HashSet;

    pub fn performance_cores() -> Option<usize> {
        count_cores(&|path| std::fs::read_to_string(path).ok())
    }

    /// Counts from Linux's files, which `read` supplies.
    fn count_cores(read: &dyn Fn(&str) -> Option<String>) -> Option<usize> {
        let status = read("/proc/self/status")?;
        let allowed = status.lines().find_map(|line| line.strip_prefix("Cpus_allowed_list:"))?;
        let mut cpus = parse_list(allowed)?;
        let about = |cpu: usize, file| read(&format!("/sys/devices/system/cpu/cpu{cpu}/{file}"));

        // Intel lists its efficiency cores, and Arm rates each core.
        let small = read("/sys/devices/cpu_atom/cpus").and_then(|list| parse_list(&list));
        if let Some(small) = small.filter(|small| cpus.iter().any(|cpu| !small.contains(cpu))) {
            cpus.retain(|cpu| !small.contains(cpu));
        }
        let rating = |cpu| about(cpu, "cpu_capacity").and_then(|text| text.trim().parse().ok());
        let best: usize = cpus.iter().filter_map(|&cpu| rating(cpu)).max().unwrap_or(0);
        cpus.retain(|&cpu| rating(cpu).is_none_or(|rating| 3 * rating >= 2 * best));

        let cores = cpus.iter().filter_map(|&cpu| about(cpu, "topology/thread_siblings_list"));
        Some(cores.collect::<HashSet<_>>().len()).filter(|&cores| cores > 0)
    }

    /// Reads a list such as `0-3,8`.
    fn parse_list(list: &str) -> Option<Vec<usize>> {
        let mut cpus = Vec::new();
        for run in list.trim().split(',') {
            let (first, last) = run.split_once('-').unwrap_or((run, run));
            cpus.extend(first.parse::<usize>().ok()?..=last.parse().ok()?);
        }
        Some(cpus)
    }

    #[cfg(test)]
    mod tests {
        use super::count_cores;

        /// Four cores of two threads each, then four efficiency cores that `marker` gives away.
        fn hybrid(allowed: &str, marker: &str) -> Option<usize> {
            count_cores(&|path| {
                let cpu = path.strip_prefix("/sys/devices/system/cpu/cpu");
                let Some((cpu, file)) = cpu.and_then(|rest| rest.split_once('/')) else {
                    let status = format!("Name:\tkiln\nCpus_allowed_list:\t{allowed}\n");
                    let small = path.contains(marker).then(|| "8-11\n".into());
                    return if path.ends_with("status") { Some(status) } else { small };
                };
                let cpu: usize = cpu.parse().unwrap();
                let (core, rating) = if cpu < 8 { (cpu / 2, 1024) } else { (cpu, 446) };
                match file {
                    "cpu_capacity" => (file == marker).then(|| format!("{rating}\n")),
                    _ => Some(format!("{core}\n")),
                }
            })
        }

        #[test]
        fn only_allowed_performance_cores_count() {
            for marker in ["cpu_atom", "cpu_capacity"] {
                assert_eq!(hybrid("0-11", marker), Some(4));
                assert_eq!(hybrid("0-2,9", marker), Some(2));
                assert_eq!(hybrid("8-10", marker), Some(3));
            }
            assert_eq!(hybrid("0-11", "nothing"), Some(8));
        }
    }
}
