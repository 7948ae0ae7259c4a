//! Pages of mapped files that are locked in memory, so that the card can copy them by itself.

use std::ffi::c_void;
use std::sync::Arc;

use cudarc::driver::{CudaContext, DriverError, sys};
use rorqual_ops::Bytes;

use crate::views;

const PAGE_BYTES: usize = 4096;

/// No copy may be using the pages when this is dropped.
pub struct Pinned {
    context: Arc<CudaContext>,
    file: Bytes,
    offset: usize,
}

fn address(file: &Bytes, offset: usize) -> *mut c_void {
    file.whole()[offset..].as_ptr().cast_mut().cast()
}

impl Pinned {
    /// Locks all of `parts`, or nothing if some are not in mapped files.
    pub fn cover(
        context: &Arc<CudaContext>,
        parts: &[&Bytes],
        progress: &mut dyn FnMut(f64),
    ) -> Result<Vec<Self>, DriverError> {
        if parts.iter().any(|part| part.file().is_none()) {
            return Ok(Vec::new());
        }
        let groups = Vec::from_iter(parts.iter().map(|&part| vec![part]));
        let (mut pinned, mut done) = (Vec::new(), 0);
        context.bind_to_thread()?;
        for view in views::cover(&groups, PAGE_BYTES, usize::MAX) {
            let (file, offset) = (parts[view.groups[0]].clone(), view.bytes.start);
            let flags = sys::CU_MEMHOSTREGISTER_READ_ONLY;
            // SAFETY: these are whole pages of the mapping, which `file` keeps until the drop.
            unsafe { sys::cuMemHostRegister_v2(address(&file, offset), view.bytes.len(), flags) }
                .result()?;
            pinned.push(Self {
                context: context.clone(),
                file,
                offset,
            });
            done += view.groups.len();
            progress(done as f64 / parts.len() as f64);
        }
        Ok(pinned)
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        if self.context.bind_to_thread().is_ok() {
            // SAFETY: `cover` registered this address.
            unsafe { sys::cuMemHostUnregister(address(&self.file, self.offset)) };
        }
    }
}
