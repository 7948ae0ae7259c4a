//! Buffers, command buffers and submission: the objects under the Vulkan host.

use ash::vk;
use rorqual_ops::{Error, Result};

use super::adapter::{Facts, Instance};
use super::failed;

#[derive(Clone, Copy, Default)]
pub struct Buffer {
    pub raw: vk::Buffer,
    memory: vk::DeviceMemory,
    pub address: u64,
}

/// Which queue takes some commands. On a device with one, it takes both kinds.
#[derive(Clone, Copy)]
pub enum Lane {
    Kernels,
    Beside,
}

/// A command buffer that is recorded anew for each use, and the fence of its last submission.
#[derive(Clone, Copy)]
pub struct Errand {
    pub commands: vk::CommandBuffer,
    fence: vk::Fence,
    queue: vk::Queue,
}

/// A device and its queues. It destroys the fences that it made; buffers are their holders'.
pub struct Context {
    pub device: ash::Device,
    pub facts: Facts,
    /// For each of [`Facts::families`].
    queues: Vec<(vk::Queue, vk::CommandPool)>,
    fences: Vec<vk::Fence>,
    /// Dropped after the device is destroyed.
    _instance: Instance,
}

impl Context {
    pub fn open(index: usize) -> Result<Self> {
        let gone = || Error::Unsupported(format!("Vulkan has no device {index}"));
        let instance = Instance::new()?.ok_or_else(gone)?;
        let facts = Facts::of(&instance, *instance.devices()?.get(index).ok_or_else(gone)?)?;
        let device = facts.create_device(&instance)?;
        let mut context = Self {
            device,
            facts,
            queues: Vec::new(),
            fences: Vec::new(),
            _instance: instance,
        };
        for family in context.facts.families() {
            let pool = (vk::CommandPoolCreateInfo::default().queue_family_index(family))
                .flags(vk::CommandPoolCreateFlags::RESET_COMMAND_BUFFER);
            // SAFETY: the device was made with one queue of this family.
            context.queues.push(unsafe {
                let pool = context.device.create_command_pool(&pool, None);
                (
                    context.device.get_device_queue(family, 0),
                    pool.map_err(failed)?,
                )
            });
        }
        Ok(context)
    }

    fn queue(&self, lane: Lane) -> (vk::Queue, vk::CommandPool) {
        self.queues[(lane as usize).min(self.queues.len() - 1)]
    }

    /// Takes the first memory type that has all of `wanted`, or failing that all of `needed`.
    pub fn buffer(
        &self,
        bytes: usize,
        wanted: vk::MemoryPropertyFlags,
        needed: vk::MemoryPropertyFlags,
    ) -> Result<Buffer> {
        let usage = vk::BufferUsageFlags::SHADER_DEVICE_ADDRESS
            | vk::BufferUsageFlags::STORAGE_BUFFER
            | vk::BufferUsageFlags::TRANSFER_SRC
            | vk::BufferUsageFlags::TRANSFER_DST;
        let families = self.facts.families();
        let sharing = match families.len() {
            1 => vk::SharingMode::EXCLUSIVE,
            _ => vk::SharingMode::CONCURRENT,
        };
        let info = vk::BufferCreateInfo::default()
            .size(bytes.max(1) as u64)
            .usage(usage)
            .sharing_mode(sharing)
            .queue_family_indices(&families);
        let mut buffer = Buffer::default();
        // SAFETY: every handle is this device's, and null handles may be destroyed.
        unsafe {
            let mut fill = || {
                buffer.raw = self.device.create_buffer(&info, None)?;
                let needs = self.device.get_buffer_memory_requirements(buffer.raw);
                let with = |flags| {
                    (0..)
                        .zip(self.facts.memory_types.memory_types_as_slice())
                        .find_map(|(index, kind)| {
                            (needs.memory_type_bits >> index & 1 == 1
                                && kind.property_flags.contains(flags))
                            .then_some(index)
                        })
                };
                let kind = with(wanted | needed)
                    .or_else(|| with(needed))
                    .ok_or(vk::Result::ERROR_OUT_OF_DEVICE_MEMORY)?;
                let mut addressable = vk::MemoryAllocateFlagsInfo::default()
                    .flags(vk::MemoryAllocateFlags::DEVICE_ADDRESS);
                let info = (vk::MemoryAllocateInfo::default().allocation_size(needs.size))
                    .memory_type_index(kind)
                    .push_next(&mut addressable);
                buffer.memory = self.device.allocate_memory(&info, None)?;
                self.device.bind_buffer_memory(buffer.raw, buffer.memory, 0)
            };
            if let Err(error) = fill() {
                self.destroy(buffer);
                return Err(failed(error));
            }
            let info = vk::BufferDeviceAddressInfo::default().buffer(buffer.raw);
            buffer.address = self.device.get_buffer_device_address(&info);
        }
        Ok(buffer)
    }

    /// # Safety
    /// The buffer must be visible to the host, and not mapped yet.
    pub unsafe fn map(&self, buffer: Buffer) -> Result<*mut u8> {
        // SAFETY: the caller's promise.
        let bytes = unsafe {
            self.device.map_memory(
                buffer.memory,
                0,
                vk::WHOLE_SIZE,
                vk::MemoryMapFlags::empty(),
            )
        };
        Ok(bytes.map_err(failed)?.cast())
    }

    /// # Safety
    /// Nothing may use the buffer now or later.
    pub unsafe fn destroy(&self, buffer: Buffer) {
        // SAFETY: the caller's promise.
        unsafe {
            self.device.destroy_buffer(buffer.raw, None);
            self.device.free_memory(buffer.memory, None);
        }
    }

    pub fn command_buffer(&mut self, lane: Lane) -> Result<vk::CommandBuffer> {
        let info = vk::CommandBufferAllocateInfo::default()
            .command_pool(self.queue(lane).1)
            .command_buffer_count(1);
        // SAFETY: `&mut self` keeps the pool to one thread.
        Ok(unsafe { self.device.allocate_command_buffers(&info) }.map_err(failed)?[0])
    }

    /// # Safety
    /// They must be for kernels, and must not be running or be used again.
    pub unsafe fn free_commands(&mut self, commands: &[vk::CommandBuffer]) {
        if !commands.is_empty() {
            // SAFETY: the caller's promise.
            unsafe {
                self.device
                    .free_command_buffers(self.queue(Lane::Kernels).1, commands)
            };
        }
    }

    pub fn errand(&mut self, lane: Lane) -> Result<Errand> {
        let signalled = vk::FenceCreateInfo::default().flags(vk::FenceCreateFlags::SIGNALED);
        // SAFETY: the device is alive.
        let fence = unsafe { self.device.create_fence(&signalled, None) }.map_err(failed)?;
        self.fences.push(fence);
        Ok(Errand {
            commands: self.command_buffer(lane)?,
            fence,
            queue: self.queue(lane).0,
        })
    }

    /// Records commands whose writes are visible to all later commands and to the host.
    ///
    /// # Safety
    /// `commands` must not be running, and `body` must record valid commands.
    pub unsafe fn encode(
        &mut self,
        commands: vk::CommandBuffer,
        body: impl FnOnce(&Self),
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            self.device
                .begin_command_buffer(commands, &Default::default())
                .map_err(failed)?;
            body(self);
            let stages = vk::PipelineStageFlags::ALL_COMMANDS | vk::PipelineStageFlags::HOST;
            self.barrier(
                commands,
                stages,
                vk::AccessFlags::MEMORY_READ | vk::AccessFlags::MEMORY_WRITE,
            );
            self.device.end_command_buffer(commands).map_err(failed)
        }
    }

    /// # Safety
    /// `commands` must be being recorded.
    pub unsafe fn barrier(
        &self,
        commands: vk::CommandBuffer,
        stages: vk::PipelineStageFlags,
        access: vk::AccessFlags,
    ) {
        let memory = [vk::MemoryBarrier::default()
            .src_access_mask(access)
            .dst_access_mask(access)];
        // SAFETY: the caller's promise.
        unsafe {
            self.device.cmd_pipeline_barrier(
                commands,
                stages,
                stages,
                vk::DependencyFlags::empty(),
                &memory,
                &[],
                &[],
            )
        };
    }

    /// Watchdogs time each submission, so each of these has its own.
    ///
    /// # Safety
    /// The commands must be for kernels and not running, and what they use must be alive.
    pub unsafe fn start(&mut self, commands: &[vk::CommandBuffer]) -> Result<()> {
        for commands in commands.chunks(1) {
            let info = [vk::SubmitInfo::default().command_buffers(commands)];
            // SAFETY: the caller's promise; `&mut self` keeps the queue to one thread.
            unsafe {
                self.device
                    .queue_submit(self.queue(Lane::Kernels).0, &info, vk::Fence::null())
            }
            .map_err(failed)?;
        }
        Ok(())
    }

    /// Submits `first` and then the errand, which joins the last of them, under its fence.
    ///
    /// # Safety
    /// As for [`Self::start`], and the errand must have been waited for.
    pub unsafe fn submit(&mut self, errand: Errand, first: &[vk::CommandBuffer]) -> Result<()> {
        let (early, last) = first.split_at(first.len().saturating_sub(1));
        let last = [last, &[errand.commands]].concat();
        let info = [vk::SubmitInfo::default().command_buffers(&last)];
        // SAFETY: the caller's promise; `&mut self` keeps the queue to one thread.
        unsafe {
            self.start(early)?;
            self.device.reset_fences(&[errand.fence]).map_err(failed)?;
            self.device
                .queue_submit(errand.queue, &info, errand.fence)
                .map_err(failed)
        }
    }

    pub fn wait(&self, errand: Errand) -> Result<()> {
        // SAFETY: fences live as long as the device.
        unsafe { self.device.wait_for_fences(&[errand.fence], true, u64::MAX) }.map_err(failed)
    }

    pub fn wait_idle(&mut self) -> Result<()> {
        // SAFETY: `&mut self` keeps the queue to one thread.
        unsafe { self.device.device_wait_idle() }.map_err(failed)
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: the host has waited for the device, and destroyed what it made.
        unsafe {
            self.fences
                .iter()
                .for_each(|&fence| self.device.destroy_fence(fence, None));
            for &(_, pool) in &self.queues {
                self.device.destroy_command_pool(pool, None);
            }
            self.device.destroy_device(None);
        }
    }
}
