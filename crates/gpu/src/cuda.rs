//! The CUDA host. At run time it needs the driver and NVRTC; at build time, nothing.

mod graph;
pub mod nvrtc;
mod pinned;

use std::sync::{Arc, Mutex};
use std::time::Duration;

use cudarc::driver::sys::CUdevice_attribute::{
    CU_DEVICE_ATTRIBUTE_INTEGRATED, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN,
};
use cudarc::driver::sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
use cudarc::driver::{CudaContext, CudaEvent, CudaFunction, CudaStream, DriverError, result, sys};
use cudarc::nvrtc::Ptx;
use rorqual_kernels::compile::{Compiled, ENTRY};
use rorqual_kernels::{Launch, Profile};
use rorqual_ops::{Bytes, Error, Result, Shape};

use crate::device::{
    Address, Allocation, Device, Dispatch, Pipeline, Recording, STAGING_BYTES, Transfer,
    staged_bytes,
};
use crate::{Adapter, Api};
use graph::{Graph, Node, Order};
use pinned::Pinned;

/// 12.3, which added the kinds of edge that graphs are built from.
const OLDEST_DRIVER: i32 = 12_030;

fn failed(error: DriverError) -> Error {
    let text = error.error_string().map(|text| text.to_string_lossy());
    Error::Device(format!("CUDA: {}", text.unwrap_or_default()))
}

fn driver_version() -> Result<i32, DriverError> {
    let mut version = 0;
    // SAFETY: the pointer is to a local.
    unsafe { sys::cuDriverGetVersion(&mut version) }.result()?;
    Ok(version)
}

pub fn adapters() -> Result<Vec<Adapter>> {
    // SAFETY: this only tries to load the library, without which every other call would panic.
    if !unsafe { sys::is_culib_present() } {
        return Ok(Vec::new());
    }
    match result::init() {
        Err(DriverError(sys::CUresult::CUDA_ERROR_NO_DEVICE)) => return Ok(Vec::new()),
        other => other.map_err(failed)?,
    }
    let driver = driver_version().map_err(failed)?;
    let (major, minor) = (driver / 1000, driver % 1000 / 10);
    if driver < OLDEST_DRIVER {
        return Err(Error::Unsupported(format!(
            "the NVIDIA driver supports CUDA {major}.{minor}; update it to version 545 or later"
        )));
    }
    let compiler = nvrtc::version()?.0;
    if compiler > major {
        return Err(Error::Unsupported(format!(
            "NVRTC {compiler} is newer than the NVIDIA driver (CUDA {major}.{minor}); update the driver"
        )));
    }
    let adapter = |ordinal| {
        let device = result::device::get(ordinal)?;
        Ok(Adapter {
            api: Api::Cuda,
            index: ordinal as usize,
            name: result::device::get_name(device)?,
            software: false,
            // SAFETY: the driver has just given this handle.
            memory: unsafe { result::device::total_mem(device) }? as u64,
        })
    };
    // CUDA itself lists the fastest card first.
    let count = result::device::get_count().map_err(failed)?;
    (0..count)
        .map(adapter)
        .collect::<Result<_, _>>()
        .map_err(failed)
}

/// Page-locked host memory, and an event that follows the last transfer from it.
struct Staging {
    bytes: *mut u8,
    sent: CudaEvent,
}

pub struct Cuda {
    context: Arc<CudaContext>,
    stream: Arc<CudaStream>,
    /// For copies that run beside kernels.
    beside: Arc<CudaStream>,
    /// Whether there are such copies that `stream` has not been told to wait for.
    copying: bool,
    /// How it is told.
    copied: CudaEvent,
    pinned: Vec<Pinned>,
    capability: u32,
    compiler: (i32, i32),
    driver: String,
    profile: Profile,
    free_bytes: u64,
    /// The first is the one in use.
    staging: Vec<Staging>,
    allocations: Vec<Option<sys::CUdeviceptr>>,
    functions: Mutex<Vec<(CudaFunction, u32)>>,
    graphs: Vec<Option<Graph>>,
}

// SAFETY: the staging memory belongs to this value, and is reached only through `&mut self`.
unsafe impl Send for Cuda {}
// SAFETY: as above.
unsafe impl Sync for Cuda {}

impl Cuda {
    pub fn open(index: usize) -> Result<Self> {
        Self::create(index, nvrtc::version()?).map_err(failed)
    }

    fn create(index: usize, compiler: (i32, i32)) -> Result<Self, DriverError> {
        let context = CudaContext::new(index)?;
        let (major, minor) = context.compute_capability()?;
        let capability = (major * 10 + minor) as u32;
        let shared_bytes =
            context.attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?;
        let driver = driver_version()?;
        let mut cuda = Self {
            stream: context.new_stream()?,
            beside: context.new_stream()?,
            copying: false,
            copied: context.new_event(None)?,
            pinned: Vec::new(),
            capability,
            compiler,
            driver: format!("CUDA {}.{}", driver / 1000, driver % 1000 / 10),
            profile: Profile::cuda(capability, shared_bytes as usize),
            free_bytes: result::mem_get_info()?.0 as u64,
            staging: Vec::new(),
            allocations: Vec::new(),
            functions: Mutex::default(),
            graphs: Vec::new(),
            context,
        };
        for _ in 0..2 {
            let sent = cuda.context.new_event(None)?;
            // SAFETY: the memory is zeroed before any slice of it is made.
            let bytes = unsafe {
                let bytes = result::malloc_host(STAGING_BYTES, 0)?.cast::<u8>();
                bytes.write_bytes(0, STAGING_BYTES);
                bytes
            };
            cuda.staging.push(Staging { bytes, sent });
        }
        Ok(cuda)
    }

    fn pointer(&self, address: Address) -> sys::CUdeviceptr {
        self.allocations[address.allocation.0].expect("it was not freed") + address.offset as u64
    }

    fn send_on(&self, stream: &CudaStream, copies: &[Transfer]) -> Result<(), DriverError> {
        self.context.bind_to_thread()?;
        // SAFETY: `staging` waits for the event below before anyone writes the buffer again.
        unsafe {
            let bytes = std::slice::from_raw_parts(self.staging[0].bytes, STAGING_BYTES);
            for (range, to) in copies {
                result::memcpy_htod_async(
                    self.pointer(*to),
                    &bytes[range.clone()],
                    stream.cu_stream(),
                )?;
            }
        }
        self.staging[0].sent.record(stream)
    }

    /// # Safety
    /// As for [`Device::record`].
    unsafe fn graph(&self, dispatches: &[Dispatch], order: Order) -> Result<Graph, DriverError> {
        self.context.bind_to_thread()?;
        let functions = self.functions.lock().expect("no holder panics");
        let nodes = dispatches.iter().map(|dispatch| {
            let (function, shared_bytes) = &functions[dispatch.pipeline.0];
            let addresses = dispatch
                .buffers
                .iter()
                .map(|&address| self.pointer(address))
                .collect();
            Node {
                function: function.cu_function(),
                shared_bytes: *shared_bytes,
                addresses,
                dispatch,
            }
        });
        // SAFETY: the context is current, and each pipeline was compiled for its dispatch.
        unsafe { Graph::new(nodes.collect(), order) }
    }
}

impl Device for Cuda {
    fn profile(&self) -> Profile {
        self.profile
    }

    fn free_bytes(&self) -> u64 {
        self.free_bytes
    }

    fn shares_memory(&self) -> bool {
        self.context.attribute(CU_DEVICE_ATTRIBUTE_INTEGRATED) == Ok(1)
    }

    fn largest_allocation(&self) -> usize {
        usize::MAX
    }

    fn compiler(&self) -> String {
        let (major, minor) = self.compiler;
        let options =
            xxhash_rust::xxh3::xxh3_64(nvrtc::options(self.capability).concat().as_bytes());
        format!("nvrtc-{major}.{minor}-{options:016x}")
    }

    fn driver(&self) -> String {
        self.driver.clone()
    }

    fn compile(&self, launch: &Launch) -> Result<Compiled<Vec<u8>>> {
        let source = launch.cuda().map_err(Error::Device)?;
        Ok(Compiled {
            code: nvrtc::compile(&source.code, self.capability)?,
            shared_bytes: source.shared_bytes,
        })
    }

    fn install(&self, kernel: &Compiled<Vec<u8>>, _: &Launch) -> Result<Pipeline> {
        let module = self
            .context
            .load_module(Ptx::from_binary(kernel.code.clone()))
            .map_err(failed)?;
        let function = module.load_function(ENTRY).map_err(failed)?;
        let shared_bytes = kernel.shared_bytes as u32;
        function
            .set_attribute(
                CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                shared_bytes as i32,
            )
            .map_err(failed)?;
        let mut functions = self.functions.lock().expect("no holder panics");
        functions.push((function, shared_bytes));
        Ok(Pipeline(functions.len() - 1))
    }

    fn allocate(&mut self, bytes: usize) -> Result<Allocation> {
        self.context.bind_to_thread().map_err(failed)?;
        // SAFETY: the host never makes a reference to device memory.
        self.allocations
            .push(Some(unsafe { result::malloc_sync(bytes) }.map_err(failed)?));
        Ok(Allocation(self.allocations.len() - 1))
    }

    fn pin(&mut self, parts: &[&Bytes], progress: &mut dyn FnMut(f64)) -> bool {
        let pinned = self.beside.synchronize().and_then(|()| {
            self.pinned.clear();
            Pinned::cover(&self.context, parts, progress)
        });
        let note = |why: &_| {
            tracing::info!(
                "experts will be copied more slowly, as they cannot be locked in memory ({})",
                failed(*why)
            )
        };
        self.pinned = pinned.inspect_err(note).unwrap_or_default();
        !self.pinned.is_empty()
    }

    fn free(&mut self, allocation: Allocation) -> Result<()> {
        self.await_beside()?;
        self.stream.synchronize().map_err(failed)?;
        let pointer = self.allocations[allocation.0]
            .take()
            .expect("it is freed once");
        // SAFETY: the stream is idle, and the pointer is forgotten.
        unsafe { result::free_sync(pointer) }.map_err(failed)
    }

    fn staging(&mut self) -> Result<&mut [u8]> {
        self.staging.swap(0, 1);
        self.staging[0].sent.synchronize().map_err(failed)?;
        // SAFETY: no transfer uses the buffer, and the slice borrows `self`.
        Ok(unsafe { std::slice::from_raw_parts_mut(self.staging[0].bytes, STAGING_BYTES) })
    }

    fn send(&mut self, copies: &[Transfer]) -> Result<()> {
        self.send_on(&self.stream, copies).map_err(failed)
    }

    fn send_beside(&mut self, copies: &[Transfer]) -> Result<()> {
        self.copying = true;
        self.send_on(&self.beside, copies).map_err(failed)
    }

    fn send_pinned(&mut self, bytes: &Bytes, to: Address) -> Result<()> {
        self.context.bind_to_thread().map_err(failed)?;
        self.copying = true;
        // SAFETY: `pinned` keeps the bytes, which nobody writes, until the copy has ended.
        unsafe { result::memcpy_htod_async(self.pointer(to), bytes, self.beside.cu_stream()) }
            .map_err(failed)
    }

    fn await_beside(&mut self) -> Result<()> {
        self.beside.synchronize().map_err(failed)
    }

    fn receive(&mut self, copies: &[Transfer]) -> Result<&[u8]> {
        self.context.bind_to_thread().map_err(failed)?;
        self.staging()?;
        // SAFETY: no transfer uses the buffer, and these copies end before it is handed on.
        unsafe {
            let bytes = std::slice::from_raw_parts_mut(self.staging[0].bytes, STAGING_BYTES);
            for (range, from) in copies {
                let (to, from) = (&mut bytes[range.clone()], self.pointer(*from));
                result::memcpy_dtoh_async(to, from, self.stream.cu_stream()).map_err(failed)?;
            }
            self.stream.synchronize().map_err(failed)?;
            Ok(&bytes[..staged_bytes(copies)])
        }
    }

    unsafe fn record(&mut self, dispatches: &[Dispatch], _: Shape) -> Result<Recording> {
        let overlap = dispatches.iter().all(|dispatch| dispatch.waits_itself);
        // SAFETY: the caller's promise.
        let graph =
            unsafe { self.graph(dispatches, Order::Dependencies { overlap }) }.map_err(failed)?;
        self.graphs.push(Some(graph));
        Ok(Recording(self.graphs.len() - 1))
    }

    fn discard(&mut self, recording: Recording) {
        self.graphs[recording.0] = None;
    }

    fn start(&mut self, recording: Recording) -> Result<()> {
        self.context.bind_to_thread().map_err(failed)?;
        if std::mem::take(&mut self.copying) {
            self.copied.record(&self.beside).map_err(failed)?;
            self.stream.wait(&self.copied).map_err(failed)?;
        }
        let graph = self.graphs[recording.0]
            .as_mut()
            .expect("it was not discarded");
        // SAFETY: the promise made to `record`.
        unsafe { graph.launch(self.stream.cu_stream()) }.map_err(failed)
    }

    unsafe fn time(&mut self, dispatches: &[Dispatch]) -> Result<Vec<Duration>> {
        self.await_beside()?;
        let time = || {
            let event = |_| {
                self.context
                    .new_event(Some(sys::CUevent_flags::CU_EVENT_DEFAULT))
            };
            let events = (0..=dispatches.len())
                .map(event)
                .collect::<Result<Vec<_>, _>>()?;
            let handles: Vec<_> = events.iter().map(CudaEvent::cu_event).collect();
            // SAFETY: the caller's promise.
            unsafe {
                self.graph(dispatches, Order::Timed(&handles))?
                    .launch(self.stream.cu_stream())
            }?;
            self.stream.synchronize()?;
            let between = |pair: &[CudaEvent]| {
                Ok(Duration::from_secs_f32(
                    pair[0].elapsed_ms(&pair[1])?.max(0.0) / 1e3,
                ))
            };
            events
                .windows(2)
                .map(between)
                .collect::<Result<_, DriverError>>()
        };
        time().map_err(failed)
    }
}

impl Drop for Cuda {
    fn drop(&mut self) {
        // After a fault these fail too, and the context's end frees everything.
        let _ = (self.stream.synchronize(), self.beside.synchronize());
        self.graphs.clear();
        // SAFETY: the stream is idle, and nothing is used again.
        unsafe {
            for &pointer in self.allocations.iter().flatten() {
                let _ = result::free_sync(pointer);
            }
            for staging in &self.staging {
                let _ = result::free_host(staging.bytes.cast());
            }
        }
    }
}
