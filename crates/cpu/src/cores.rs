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
        let (mut cores, mut size) = (0u32, size_of::<u32>());
        // SAFETY: the name ends in a zero, and `size` is the size of `cores`.
        let status = unsafe {
            let (name, value) = (c"hw.perflevel0.physicalcpu".as_ptr(), (&raw mut cores).cast());
            libc::sysctlbyname(name, value, &mut size, std::ptr::null_mut(), 0)
        };
        (status == 0).then_some(cores as usize)
    }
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
