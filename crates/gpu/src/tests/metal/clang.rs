//! Gives Metal source to clang, with the stand-in header and runtime of the folder `metal`.
//!
//! Outcomes are kept by a hash of all that decides them, so a second run compiles nothing.

use crate::tests::skipped;
use std::ffi::{CStr, OsStr, c_char};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;

const FILES: [(&str, &str); 4] = [
    ("metal_stdlib", include_str!("../../../metal/metal_stdlib")),
    ("simd/simd.h", include_str!("../../../metal/simd/simd.h")),
    ("runtime.h", include_str!("../../../metal/runtime.h")),
    ("runtime.cpp", include_str!("../../../metal/runtime.cpp")),
];

/// Makes C++ as strict as Metal, which has no doubles and converts no vector unasked.
const AS_METAL: &str = "-std=c++17 -nostdinc -I. -Xclang -cl-single-precision-constant \
    -flax-vector-conversions=none -w -ferror-limit=4";
/// Apple's compiler has fast math on, and rounds to f16 after each operation.
const RUNNING: &str = "-O1 -ffast-math -fexcess-precision=16 -march=native -fno-exceptions \
    -shared -fPIC -fvisibility-inlines-hidden -nostdlib++";

type Entry = unsafe extern "C" fn();
type Dispatch = unsafe extern "C" fn(Entry, u32, *const u32, *const *mut u8) -> *const c_char;

pub struct Clang {
    program: PathBuf,
    folder: PathBuf,
    runtime: OnceLock<Dispatch>,
}

#[derive(Clone, Copy)]
pub struct Kernel {
    entry: Entry,
    threads: u32,
    runtime: Dispatch,
}

impl Clang {
    /// The one that `KILN_CLANG` names. Without it a test says that it is skipped.
    pub fn find() -> Option<&'static Self> {
        static FOUND: OnceLock<Option<Clang>> = OnceLock::new();
        let found = FOUND.get_or_init(|| std::env::var_os("KILN_CLANG").map(|c| Self::new(&c)));
        if found.is_none() {
            skipped("it needs clang++ 19 or later on Linux, named in KILN_CLANG");
        }
        found.as_ref()
    }

    fn new(program: &OsStr) -> Self {
        let version = Command::new(program).arg("--version").output().expect("KILN_CLANG runs");
        let name = format!("metal-{}", hash((FILES, AS_METAL, RUNNING, version.stdout)));
        let folder = std::env::current_exe().unwrap().with_file_name(name);
        std::fs::create_dir_all(folder.join("simd")).unwrap();
        for (name, text) in FILES {
            std::fs::write(folder.join(name), text).unwrap();
        }
        Self { program: program.into(), folder, runtime: OnceLock::new() }
    }

    fn run(&self, flags: &str, files: &[&Path]) -> Result<(), String> {
        let mut command = Command::new(&self.program);
        command.current_dir(&self.folder).args(flags.split_whitespace()).args(files);
        let output = command.output().unwrap();
        output.status.success().then_some(()).ok_or(String::from_utf8_lossy(&output.stderr).into())
    }

    /// The file stays, so that a failure can be looked up by its line.
    fn save(&self, text: &str, extension: &str) -> PathBuf {
        let path = self.folder.join(format!("{}.{extension}", hash(text)));
        let file = tempfile::NamedTempFile::new_in(&self.folder).unwrap();
        std::fs::write(&file, text).unwrap();
        file.persist(&path).unwrap();
        path
    }

    /// Checks the types of some sources, in one run because starting clang takes longer than that.
    pub fn check(&self, sources: &[String], address_spaces: bool) -> Result<(), String> {
        let passed = |source: &String| self.folder.join(format!("{}.passed", hash(source)));
        let fresh = Vec::from_iter(sources.iter().filter(|source| !passed(source).exists()));
        if fresh.is_empty() {
            return Ok(());
        }
        let mut all = String::from("#include <metal_stdlib>\n");
        for (index, source) in fresh.iter().enumerate() {
            let file = self.save(source, "metal");
            all += &format!("namespace source{index} {{\n#include {file:?}\n}}\n");
        }
        let spaces = if address_spaces { "-DADDRESS_SPACES" } else { "" };
        self.run(&format!("{AS_METAL} {spaces} -fsyntax-only"), &[&self.save(&all, "cpp")])?;
        fresh.into_iter().for_each(|source| std::fs::write(passed(source), "").unwrap());
        Ok(())
    }

    pub fn kernel(&self, source: &str) -> Result<Kernel, String> {
        let shared = self.folder.join("runtime.so");
        let runtime = *self.runtime.get_or_init(|| {
            let flags =
                "-std=c++17 -O2 -U_FORTIFY_SOURCE -shared -fPIC -fno-exceptions -nostdlib++";
            self.link(flags, &[Path::new("runtime.cpp")], &shared).unwrap();
            symbol(&shared, "dispatch")
        });
        let (call, threads) = call_of(source);
        let file = self.save(source, "metal");
        let caller = format!("#include {file:?}\nextern \"C\" void entry() {{ {call}; }}\n");
        let caller = self.save(&caller, "cpp");
        let library = caller.with_extension("so");
        self.link(&format!("{AS_METAL} {RUNNING}"), &[&caller, &shared], &library)?;
        Ok(Kernel { entry: symbol(&library, "entry"), threads, runtime })
    }

    fn link(&self, flags: &str, inputs: &[&Path], library: &Path) -> Result<(), String> {
        if !library.exists() {
            let made = tempfile::NamedTempFile::new_in(&self.folder).unwrap().into_temp_path();
            self.run(flags, &[inputs, &[Path::new("-o"), &made]].concat())?;
            // Another thread may have been faster, and its library may be in use.
            drop(made.persist_noclobber(library));
        }
        Ok(())
    }
}

impl Kernel {
    /// `buffers` are by Metal's slots. Fails if the kernel breaks a rule of barriers or SIMD groups.
    ///
    /// # Safety
    /// The kernel must stay within the buffers.
    pub unsafe fn dispatch(&self, grid: [u32; 3], buffers: &[*mut u8]) -> Result<(), String> {
        // SAFETY: the runtime returns null or a string of this thread's.
        unsafe {
            let fault = (self.runtime)(self.entry, self.threads, grid.as_ptr(), buffers.as_ptr());
            if fault.is_null() {
                Ok(())
            } else {
                Err(CStr::from_ptr(fault).to_string_lossy().into())
            }
        }
    }
}

/// A call of the source's kernel with what its attributes ask for, and its number of threads.
fn call_of(source: &str) -> (String, u32) {
    let after = |text: &'static str| source.split_once(text).unwrap_or_else(|| panic!("{text}")).1;
    let threads = after("[[max_total_threads_per_threadgroup(").split_once(')').unwrap().0;
    let (name, rest) = after("kernel void ").split_once('(').unwrap();
    let parameters = rest.split_once("\n) {").unwrap().0.lines().filter(|line| !line.is_empty());
    let (index, group) = ("runtime::current->index", "runtime::current->group");
    let argument = |(place, parameter): (usize, &str)| {
        let attribute = parameter.split_once("[[").map(|(_, rest)| rest.trim_end_matches(']'));
        match attribute {
            Some("thread_index_in_threadgroup") => index.into(),
            Some("thread_index_in_simdgroup") => format!("{index} % runtime::SIMD_WIDTH"),
            Some("thread_position_in_threadgroup") => format!("metal::uint3({index}, 0u, 0u)"),
            Some("threadgroup_position_in_grid") => {
                format!("metal::uint3({group}[0], {group}[1], {group}[2])")
            }
            Some("thread_position_in_grid") => {
                format!("metal::uint3({group}[0] * {threads} + {index}, {group}[1], {group}[2])")
            }
            Some(buffer) if buffer.starts_with("buffer(") => {
                format!("runtime::Buffer{{{}}}", &buffer["buffer".len()..])
            }
            None if parameter.contains("threadgroup ") => {
                format!("runtime::Threadgroup{{{place}}}")
            }
            _ => panic!("the emulator cannot pass `{parameter}`"),
        }
    };
    let arguments: Vec<String> = parameters.enumerate().map(argument).collect();
    (format!("{name}({})", arguments.join(", ")), threads.parse().unwrap())
}

/// The library is never unloaded.
fn symbol<T: Copy>(library: &Path, name: &str) -> T {
    // SAFETY: the library was built here, and the callers name each symbol's type as C++ has it.
    unsafe {
        let library = Box::leak(Box::new(libloading::Library::new(library).unwrap()));
        *library.get(name.as_bytes()).unwrap()
    }
}

fn hash(value: impl Hash) -> String {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    format!("{:016x}", hasher.finish())
}
