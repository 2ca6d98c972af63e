//! Large allocations, and the means for threads to write to different parts of one.

use bytemuck::Pod;
use kiln_program::{Error, Result};
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut, Range};
use std::ptr::NonNull;

/// Floats in a cache line. Buffers start at multiples of this.
pub const LINE_FLOATS: usize = 16;

/// The most that the system adds to a [`Region`] by rounding it up to pages.
pub const REGION_SLACK: usize = 16 << 10;

/// Zeroed, page-aligned memory that takes no room until it is touched, and is given back to the
/// system when dropped.
pub struct Region<T> {
    start: NonNull<T>,
    length: usize,
}

// SAFETY: a region owns its memory, as a `Box<[T]>` does.
unsafe impl<T: Send> Send for Region<T> {}
// SAFETY: as above.
unsafe impl<T: Sync> Sync for Region<T> {}

impl<T: Pod> Region<T> {
    pub fn new(length: usize) -> Result<Self> {
        if length == 0 {
            return Ok(Self { start: NonNull::dangling(), length });
        }
        let bytes = length.saturating_mul(size_of::<T>());
        let access = libc::PROT_READ | libc::PROT_WRITE;
        let flags = libc::MAP_PRIVATE | libc::MAP_ANON;
        // SAFETY: a new anonymous mapping overlaps nothing.
        let address = unsafe { libc::mmap(std::ptr::null_mut(), bytes, access, flags, -1, 0) };
        let start = NonNull::new(address.cast()).filter(|_| address != libc::MAP_FAILED);
        let start = start.ok_or_else(|| {
            let cause = std::io::Error::last_os_error();
            Error::Device(format!("cannot allocate {bytes} bytes: {cause}"))
        })?;
        // Streaming through small pages loses much of the bandwidth to address translation.
        #[cfg(target_os = "linux")]
        // SAFETY: the range is the new mapping, and the advice does not change its contents.
        unsafe {
            libc::madvise(address, bytes, libc::MADV_HUGEPAGE);
        }
        Ok(Self { start, length })
    }
}

impl<T: Pod> Deref for Region<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: the mapping has that many elements, and any bytes are a valid `T`.
        unsafe { std::slice::from_raw_parts(self.start.as_ptr(), self.length) }
    }
}

impl<T: Pod> DerefMut for Region<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as in `deref`, and `self` is borrowed exclusively.
        unsafe { std::slice::from_raw_parts_mut(self.start.as_ptr(), self.length) }
    }
}

impl<T> Drop for Region<T> {
    fn drop(&mut self) {
        if self.length > 0 {
            // SAFETY: this is the mapping that `new` made, and nothing borrows it any more.
            unsafe { libc::munmap(self.start.as_ptr().cast(), self.length * size_of::<T>()) };
        }
    }
}

/// A slice whose parts are written by different threads.
pub struct Divided<'a, T> {
    start: *mut T,
    length: usize,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: the callers of `part` keep the threads apart.
unsafe impl<T: Send> Sync for Divided<'_, T> {}

impl<'a, T> Divided<'a, T> {
    pub fn new(slice: &'a mut [T]) -> Self {
        Self { start: slice.as_mut_ptr(), length: slice.len(), borrow: PhantomData }
    }

    /// # Safety
    ///
    /// No other part that overlaps this one may be in use while it is.
    pub unsafe fn part(&self, start: usize, length: usize) -> &'a mut [T] {
        self.check(start..start + length);
        // SAFETY: the range is within the slice, and the caller has it to itself.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(start), length) }
    }

    /// # Safety
    ///
    /// No [`Divided::part`] that overlaps this one may be in use while it is.
    pub unsafe fn view(&self, start: usize, length: usize) -> &'a [T] {
        self.check(start..start + length);
        // SAFETY: the range is within the slice, and nothing writes to it.
        unsafe { std::slice::from_raw_parts(self.start.add(start), length) }
    }

    fn check(&self, range: Range<usize>) {
        assert!(range.start <= range.end && range.end <= self.length, "{range:?} is out of bounds");
    }
}

/// Cuts buffers of these lengths from a thread's scratch, each at the start of a cache line.
pub fn carve<const N: usize>(mut scratch: &mut [f32], lengths: [usize; N]) -> [&mut [f32]; N] {
    lengths.map(|length| {
        let (part, rest) = std::mem::take(&mut scratch).split_at_mut(carved(&[length]));
        scratch = rest;
        &mut part[..length]
    })
}

/// The floats that [`carve`] needs.
pub fn carved(lengths: &[usize]) -> usize {
    lengths.iter().map(|length| length.next_multiple_of(LINE_FLOATS)).sum()
}
