//! Dispatches as a CUDA graph.

use std::ffi::c_void;
use std::ptr::{from_mut, null, null_mut};

use cudarc::driver::{DriverError, sys};

/// A kernel and its arguments.
pub struct Node<'a> {
    pub function: sys::CUfunction,
    pub shared_bytes: u32,
    pub addresses: Vec<sys::CUdeviceptr>,
    pub dispatch: &'a crate::device::Dispatch,
}

/// What orders the nodes of a graph.
#[derive(Clone, Copy)]
pub enum Order<'a> {
    /// Each node's own dependencies. With `overlap`, a node starts before they end, and waits
    /// for them itself.
    Dependencies { overlap: bool },
    /// One after another, with one of these events before the first node and after each.
    Timed(&'a [sys::CUevent]),
}

pub struct Graph(sys::CUgraphExec);

// SAFETY: a graph may be launched from any thread, and `launch` takes it exclusively.
unsafe impl Send for Graph {}
// SAFETY: a shared reference can do nothing.
unsafe impl Sync for Graph {}

impl Graph {
    /// # Safety
    /// The context must be current, and each node's arguments must match its function.
    pub unsafe fn new(nodes: Vec<Node>, order: Order) -> Result<Self, DriverError> {
        let (mut graph, mut executable) = (null_mut(), null_mut());
        // SAFETY: the caller's promise; `graph` lives until it is destroyed here.
        unsafe {
            sys::cuGraphCreate(&mut graph, 0).result()?;
            let made = add_nodes(graph, nodes, order).and_then(|()| {
                sys::cuGraphInstantiateWithFlags(&mut executable, graph, 0).result()
            });
            sys::cuGraphDestroy(graph).result()?;
            made.map(|()| Self(executable))
        }
    }

    /// # Safety
    /// The memory that the graph names must still be allocated.
    pub unsafe fn launch(&mut self, stream: sys::CUstream) -> Result<(), DriverError> {
        // SAFETY: the caller's promise.
        unsafe { sys::cuGraphLaunch(self.0, stream) }.result()
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: the handle is this value's own, and CUDA lets a running graph finish.
        unsafe { sys::cuGraphExecDestroy(self.0) };
    }
}

/// # Safety
/// As for [`Graph::new`].
unsafe fn add_nodes(
    graph: sys::CUgraph,
    nodes: Vec<Node>,
    order: Order,
) -> Result<(), DriverError> {
    let programmatic = matches!(order, Order::Dependencies { overlap: true });
    let connect = |from: sys::CUgraphNode, to: sys::CUgraphNode| {
        let edge = sys::CUgraphEdgeData {
            from_port: sys::CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC as u8,
            to_port: 0,
            type_: sys::CUgraphDependencyType::CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC as u8,
            reserved: [0; 5],
        };
        // SAFETY: both nodes are in `graph`.
        unsafe {
            match programmatic {
                true => sys::cuGraphAddDependencies_v2(graph, &from, &to, &edge, 1),
                false => sys::cuGraphAddDependencies_v2(graph, &from, &to, null(), 1),
            }
        }
        .result()
    };
    let mark = |event: sys::CUevent| {
        let mut handle = null_mut();
        // SAFETY: the event outlives the graph.
        unsafe { sys::cuGraphAddEventRecordNode(&mut handle, graph, null(), 0, event) }.result()?;
        Ok::<_, DriverError>(handle)
    };

    let mut handles = Vec::with_capacity(nodes.len());
    let mut last_mark = None;
    for (index, mut node) in nodes.into_iter().enumerate() {
        let mut info = node.dispatch.info;
        let mut parameters: Vec<*mut c_void> = node
            .addresses
            .iter_mut()
            .map(|address| from_mut(address).cast())
            .collect();
        parameters.push(info.as_mut_ptr().cast());
        let [x, y, z] = node.dispatch.cubes;
        let launch = sys::CUDA_KERNEL_NODE_PARAMS {
            func: node.function,
            gridDimX: x,
            gridDimY: y,
            gridDimZ: z,
            blockDimX: node.dispatch.threads,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: node.shared_bytes,
            kernelParams: parameters.as_mut_ptr(),
            extra: null_mut(),
            kern: null_mut(),
            ctx: null_mut(),
        };
        let mut handle = null_mut();
        // SAFETY: `parameters` matches the function, and the call copies the values.
        unsafe { sys::cuGraphAddKernelNode_v2(&mut handle, graph, null(), 0, &launch) }.result()?;
        match order {
            Order::Dependencies { .. } => {
                for &earlier in &node.dispatch.after {
                    connect(handles[earlier], handle)?;
                }
            }
            Order::Timed(events) => {
                connect(last_mark.map_or_else(|| mark(events[0]), Ok)?, handle)?;
                connect(handle, *last_mark.insert(mark(events[index + 1])?))?;
            }
        }
        handles.push(handle);
    }
    Ok(())
}
