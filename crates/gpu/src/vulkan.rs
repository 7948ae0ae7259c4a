//! The Vulkan host. Kernels reach every buffer through a device address in the push
//! constants, so there are no descriptor sets and all pipelines share one layout.

mod adapter;
mod commands;
pub mod moltenvk;

pub use adapter::adapters;

use std::ffi::CString;
use std::sync::Mutex;
use std::time::Duration;

use ash::vk;
use rorqual_kernels::compile::{Compiled, ENTRY, push_constant_bytes};
use rorqual_kernels::{Launch, Profile};
use rorqual_ops::{Error, Result, Shape};

use crate::device::{
    Address, Allocation, Device, Dispatch, Pipeline, Recording, STAGING_BYTES, Transfer,
    staged_bytes,
};
use crate::schedule::{self, Batch};
use crate::transfer;
use commands::{Buffer, Context, Errand, Lane};

fn failed(error: vk::Result) -> Error {
    Error::Device(format!("Vulkan: {error}"))
}

#[derive(Clone, Copy)]
struct Staging {
    buffer: Buffer,
    bytes: *mut u8,
    /// For each [`Lane`].
    errands: [Errand; 2],
}

/// Recorded dispatches, and the buffer of their info blocks.
struct Recorded {
    /// One for each batch.
    commands: Vec<vk::CommandBuffer>,
    infos: Allocation,
}

pub struct Vulkan {
    context: Context,
    layout: vk::PipelineLayout,
    /// The first is the one in use.
    staging: Vec<Staging>,
    buffers: Vec<Option<Buffer>>,
    pipelines: Mutex<Vec<vk::Pipeline>>,
    recordings: Vec<Option<Recorded>>,
}

// SAFETY: the staging memory belongs to this value, and is reached only through `&mut self`.
unsafe impl Send for Vulkan {}
// SAFETY: as above.
unsafe impl Sync for Vulkan {}

impl Vulkan {
    pub fn open(index: usize) -> Result<Self> {
        let mut vulkan = Self {
            context: Context::open(index)?,
            layout: vk::PipelineLayout::null(),
            staging: Vec::new(),
            buffers: Vec::new(),
            pipelines: Mutex::default(),
            recordings: Vec::new(),
        };
        let constants = [vk::PushConstantRange::default()
            .stage_flags(vk::ShaderStageFlags::COMPUTE)
            .size(push_constant_bytes(vulkan.profile()) as u32)];
        let layout = vk::PipelineLayoutCreateInfo::default().push_constant_ranges(&constants);
        // SAFETY: the device is alive.
        vulkan.layout = unsafe { vulkan.context.device.create_pipeline_layout(&layout, None) }
            .map_err(failed)?;
        for _ in 0..2 {
            let mappable =
                vk::MemoryPropertyFlags::HOST_VISIBLE | vk::MemoryPropertyFlags::HOST_COHERENT;
            let buffer = vulkan.context.buffer(
                STAGING_BYTES,
                vk::MemoryPropertyFlags::HOST_CACHED,
                mappable,
            )?;
            vulkan.buffers.push(Some(buffer));
            // SAFETY: the buffer is new, and visible to the host.
            let bytes = unsafe { vulkan.context.map(buffer) }?;
            vulkan.staging.push(Staging {
                buffer,
                bytes,
                errands: [
                    vulkan.context.errand(Lane::Kernels)?,
                    vulkan.context.errand(Lane::Beside)?,
                ],
            });
        }
        Ok(vulkan)
    }

    fn buffer(&self, allocation: Allocation) -> Buffer {
        self.buffers[allocation.0].expect("it was not freed")
    }

    /// Records `batches`, calling `between` with the count of waves done, before the first and
    /// after each.
    ///
    /// # Safety
    /// As for [`Device::record`], and `between` must record valid commands.
    unsafe fn encode(
        &mut self,
        dispatches: &[Dispatch],
        batches: &[Batch],
        between: impl Fn(&Context, vk::CommandBuffer, usize),
    ) -> Result<Recorded> {
        let blocks: Vec<_> = dispatches
            .iter()
            .flat_map(|dispatch| dispatch.info)
            .collect();
        let infos = self.allocate(size_of_val(&blocks[..]))?;
        transfer::upload(
            self,
            Address {
                allocation: infos,
                offset: 0,
            },
            bytemuck::cast_slice(&blocks),
        )?;
        let pointers = |(index, dispatch): (usize, &Dispatch)| -> Vec<u64> {
            let info = Address {
                allocation: infos,
                offset: index * size_of_val(&dispatch.info),
            };
            let addresses = dispatch.buffers.iter().chain([&info]);
            addresses
                .map(|address| self.buffer(address.allocation).address + address.offset as u64)
                .collect()
        };
        let pointers: Vec<_> = dispatches.iter().enumerate().map(pointers).collect();
        let pipelines = self.pipelines.get_mut().expect("no holder panics");
        let layout = self.layout;
        let (mut buffers, mut done) = (Vec::new(), 0);
        for batch in batches {
            let commands = self.context.command_buffer(Lane::Kernels)?;
            buffers.push(commands);
            // SAFETY: the command buffer is new, and the rest is the caller's promise.
            unsafe {
                self.context.encode(commands, |context| {
                    let device = &context.device;
                    if done == 0 {
                        between(context, commands, 0);
                    }
                    for wave in batch {
                        for &index in wave {
                            let pipeline = pipelines[dispatches[index].pipeline.0];
                            let [x, y, z] = dispatches[index].cubes;
                            let constants = bytemuck::cast_slice(&pointers[index]);
                            let (point, stage) = (
                                vk::PipelineBindPoint::COMPUTE,
                                vk::ShaderStageFlags::COMPUTE,
                            );
                            device.cmd_bind_pipeline(commands, point, pipeline);
                            device.cmd_push_constants(commands, layout, stage, 0, constants);
                            device.cmd_dispatch(commands, x, y, z);
                        }
                        done += 1;
                        between(context, commands, done);
                    }
                })?;
            }
        }
        Ok(Recorded {
            commands: buffers,
            infos,
        })
    }

    /// Records copies between the staging buffer in use and device memory, and submits them after
    /// `first`.
    fn copy(
        &mut self,
        first: &[vk::CommandBuffer],
        copies: &[Transfer],
        to_device: bool,
        lane: Lane,
    ) -> Result<()> {
        let (staging, errand) = (
            self.staging[0].buffer,
            self.staging[0].errands[lane as usize],
        );
        let buffers = &self.buffers;
        // SAFETY: `staging` waited for this errand, and callers keep ranges inside both buffers.
        unsafe {
            self.context.encode(errand.commands, |context| {
                for (range, address) in copies.iter().filter(|(range, _)| !range.is_empty()) {
                    let device = (
                        buffers[address.allocation.0].expect("it was not freed").raw,
                        address.offset as u64,
                    );
                    let host = (staging.raw, range.start as u64);
                    let (from, to) = if to_device {
                        (host, device)
                    } else {
                        (device, host)
                    };
                    let region = vk::BufferCopy {
                        src_offset: from.1,
                        dst_offset: to.1,
                        size: range.len() as u64,
                    };
                    context
                        .device
                        .cmd_copy_buffer(errand.commands, from.0, to.0, &[region]);
                }
            })?;
            self.context.submit(errand, first)
        }
    }

    /// Runs `first`, and then fetches bytes.
    fn fetch(&mut self, first: &[vk::CommandBuffer], copies: &[Transfer]) -> Result<&[u8]> {
        let bytes = staged_bytes(copies);
        assert!(bytes <= self.staging()?.len());
        self.copy(first, copies, false, Lane::Kernels)?;
        self.context
            .wait(self.staging[0].errands[Lane::Kernels as usize])?;
        // SAFETY: the copy has ended, and the slice borrows `self`.
        Ok(unsafe { std::slice::from_raw_parts(self.staging[0].bytes, bytes) })
    }

    /// A recording's commands, once the copies that they may need have ended.
    fn ready_commands(&mut self, recording: Recording) -> Result<Vec<vk::CommandBuffer>> {
        self.await_beside()?;
        let recorded = self.recordings[recording.0].as_ref();
        Ok(recorded.expect("it was not discarded").commands.clone())
    }

    fn release(&mut self, recorded: Recorded) -> Result<()> {
        self.free(recorded.infos)?;
        // SAFETY: `free` waited for the device.
        unsafe { self.context.free_commands(&recorded.commands) };
        Ok(())
    }
}

/// # Safety
/// `commands` must be being recorded.
unsafe fn compute_barrier(context: &Context, commands: vk::CommandBuffer) {
    // The broader `MEMORY_*` access costs twice as much on NVIDIA.
    let access = vk::AccessFlags::SHADER_READ | vk::AccessFlags::SHADER_WRITE;
    // SAFETY: the caller's promise.
    unsafe { context.barrier(commands, vk::PipelineStageFlags::COMPUTE_SHADER, access) };
}

impl Device for Vulkan {
    fn profile(&self) -> Profile {
        self.context.facts.profile
    }

    fn free_bytes(&self) -> u64 {
        self.context.facts.free_bytes
    }

    fn shares_memory(&self) -> bool {
        self.context.facts.integrated
    }

    fn largest_allocation(&self) -> usize {
        self.context.facts.largest_allocation
    }

    fn compiler(&self) -> String {
        // Drivers keep their own cache of the machine code.
        "spirv".into()
    }

    fn driver(&self) -> String {
        self.context.facts.driver.clone()
    }

    fn compile(&self, launch: &Launch) -> Result<Compiled<Vec<u8>>> {
        let module = launch.spirv().map_err(Error::Device)?;
        Ok(Compiled {
            code: bytemuck::cast_slice(&module.code).to_vec(),
            shared_bytes: module.shared_bytes,
        })
    }

    fn install(&self, kernel: &Compiled<Vec<u8>>, launch: &Launch) -> Result<Pipeline> {
        let (device, facts) = (&self.context.device, &self.context.facts);
        let mut words: Vec<u32> = bytemuck::pod_collect_to_vec(&kernel.code);
        if facts.over_metal {
            words = moltenvk::adapt(&words);
        }
        let entry = CString::new(ENTRY).expect("it holds no zero");
        // Kernels are made for one plane width, and some GPUs would otherwise pick another.
        let mut width = vk::PipelineShaderStageRequiredSubgroupSizeCreateInfo::default()
            .required_subgroup_size(launch.profile.plane as u32);
        // SAFETY: the code came from `compile`, and the module outlives the pipeline's creation.
        let made = unsafe {
            let module = device
                .create_shader_module(&vk::ShaderModuleCreateInfo::default().code(&words), None)
                .map_err(failed)?;
            let mut stage = (vk::PipelineShaderStageCreateInfo::default()
                .stage(vk::ShaderStageFlags::COMPUTE))
            .module(module)
            .name(&entry);
            if facts.pins_plane {
                stage = stage
                    .flags(vk::PipelineShaderStageCreateFlags::REQUIRE_FULL_SUBGROUPS)
                    .push_next(&mut width);
            }
            let info = [vk::ComputePipelineCreateInfo::default()
                .stage(stage)
                .layout(self.layout)];
            let made = device.create_compute_pipelines(vk::PipelineCache::null(), &info, None);
            device.destroy_shader_module(module, None);
            made.map_err(|(_, error)| failed(error))?
        };
        let mut pipelines = self.pipelines.lock().expect("no holder panics");
        pipelines.extend(made);
        Ok(Pipeline(pipelines.len() - 1))
    }

    fn allocate(&mut self, bytes: usize) -> Result<Allocation> {
        let local = vk::MemoryPropertyFlags::DEVICE_LOCAL;
        self.buffers
            .push(Some(self.context.buffer(bytes, local, local)?));
        Ok(Allocation(self.buffers.len() - 1))
    }

    fn free(&mut self, allocation: Allocation) -> Result<()> {
        self.context.wait_idle()?;
        let buffer = self.buffers[allocation.0].take().expect("it is freed once");
        // SAFETY: the device is idle, and the buffer is forgotten.
        unsafe { self.context.destroy(buffer) };
        Ok(())
    }

    fn staging(&mut self) -> Result<&mut [u8]> {
        self.staging.swap(0, 1);
        for errand in self.staging[0].errands {
            self.context.wait(errand)?;
        }
        // SAFETY: no transfer uses the mapping, and the slice borrows `self`.
        Ok(unsafe { std::slice::from_raw_parts_mut(self.staging[0].bytes, STAGING_BYTES) })
    }

    fn send(&mut self, copies: &[Transfer]) -> Result<()> {
        self.copy(&[], copies, true, Lane::Kernels)
    }

    fn send_beside(&mut self, copies: &[Transfer]) -> Result<()> {
        self.copy(&[], copies, true, Lane::Beside)
    }

    fn await_beside(&mut self) -> Result<()> {
        let mut errands = self
            .staging
            .iter()
            .map(|it| it.errands[Lane::Beside as usize]);
        errands.try_for_each(|errand| self.context.wait(errand))
    }

    fn receive(&mut self, copies: &[Transfer]) -> Result<&[u8]> {
        self.fetch(&[], copies)
    }

    unsafe fn record(&mut self, dispatches: &[Dispatch], shape: Shape) -> Result<Recording> {
        let batches = schedule::batches(dispatches, shape, usize::MAX);
        // SAFETY: the caller's promise; barriers are recorded while the buffer is open.
        let recorded = unsafe {
            self.encode(dispatches, &batches, |context, commands, done| {
                if done > 0 {
                    compute_barrier(context, commands);
                }
            })
        }?;
        self.recordings.push(Some(recorded));
        Ok(Recording(self.recordings.len() - 1))
    }

    fn discard(&mut self, recording: Recording) {
        if let Some(recorded) = self.recordings[recording.0].take() {
            // Only a lost device fails here, and the next call reports that.
            let _ = self.release(recorded);
        }
    }

    fn start(&mut self, recording: Recording) -> Result<()> {
        let commands = self.ready_commands(recording)?;
        // SAFETY: the promise made to `record`, and the last run was waited for.
        unsafe { self.context.start(&commands) }
    }

    fn run(&mut self, recording: Recording, reply: &[Transfer]) -> Result<&[u8]> {
        let commands = self.ready_commands(recording)?;
        self.fetch(&commands, reply)
    }

    unsafe fn time(&mut self, dispatches: &[Dispatch]) -> Result<Vec<Duration>> {
        self.await_beside()?;
        let in_turn = [(0..dispatches.len()).map(|index| vec![index]).collect()];
        let mut ticks = vec![0u64; dispatches.len() + 1];
        let count = ticks.len() as u32;
        let info = vk::QueryPoolCreateInfo::default()
            .query_type(vk::QueryType::TIMESTAMP)
            .query_count(count);
        // SAFETY: the caller's promise; the pool has a query for each stamp, and outlives the run.
        unsafe {
            let pool = self
                .context
                .device
                .create_query_pool(&info, None)
                .map_err(failed)?;
            let mut measure = || {
                let recorded = self.encode(dispatches, &in_turn, |context, commands, done| {
                    if done == 0 {
                        context
                            .device
                            .cmd_reset_query_pool(commands, pool, 0, count);
                    }
                    compute_barrier(context, commands);
                    context.device.cmd_write_timestamp(
                        commands,
                        vk::PipelineStageFlags::COMPUTE_SHADER,
                        pool,
                        done as u32,
                    );
                })?;
                self.fetch(&recorded.commands, &[])?;
                self.release(recorded)?;
                let flags = vk::QueryResultFlags::TYPE_64 | vk::QueryResultFlags::WAIT;
                self.context
                    .device
                    .get_query_pool_results(pool, 0, &mut ticks, flags)
                    .map_err(failed)
            };
            let measured = measure();
            self.context.device.destroy_query_pool(pool, None);
            measured?;
        }
        let tick = f64::from(self.context.facts.tick_nanoseconds) / 1e9;
        let between =
            |pair: &[u64]| Duration::from_secs_f64(pair[1].saturating_sub(pair[0]) as f64 * tick);
        Ok(ticks.windows(2).map(between).collect())
    }
}

impl Drop for Vulkan {
    fn drop(&mut self) {
        // A lost device counts as idle.
        let _ = self.context.wait_idle();
        // SAFETY: the device is idle, and nothing is used again.
        unsafe {
            for &pipeline in self
                .pipelines
                .get_mut()
                .iter()
                .flat_map(|pipelines| pipelines.iter())
            {
                self.context.device.destroy_pipeline(pipeline, None);
            }
            self.buffers
                .iter()
                .flatten()
                .for_each(|&buffer| self.context.destroy(buffer));
            self.context
                .device
                .destroy_pipeline_layout(self.layout, None);
        }
    }
}
