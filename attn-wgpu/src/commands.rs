//! Device work as plain values, so that it can go to the queue or into someone's encoder.

pub(crate) enum Command {
    Copy {
        from: wgpu::Buffer,
        from_offset: u64,
        to: wgpu::Buffer,
        to_offset: u64,
        bytes: u64,
    },
    Dispatch {
        pipeline: wgpu::ComputePipeline,
        bindings: wgpu::BindGroup,
        grid: [u32; 3],
    },
    /// Ends a submit, where the submits are ours to make.
    Yield,
}

/// Makes one compute pass of each stretch of dispatches. `clock` times them all together.
pub(crate) fn encode(
    commands: &[Command],
    encoder: &mut wgpu::CommandEncoder,
    clock: Option<wgpu::ComputePassTimestampWrites<'_>>,
) {
    // Each copy ends a pass. Passes with nothing in them are made only to hold a timestamp.
    let stretches: Vec<_> = commands.split(|c| matches!(c, Command::Copy { .. })).collect();
    let mut copies = commands.iter().filter(|c| matches!(c, Command::Copy { .. }));
    for (index, stretch) in stretches.iter().enumerate() {
        let timestamp_writes = clock.clone().and_then(|mut clock| {
            clock.beginning_of_pass_write_index.take_if(|_| index > 0);
            clock.end_of_pass_write_index.take_if(|_| index + 1 < stretches.len());
            clock.beginning_of_pass_write_index.or(clock.end_of_pass_write_index).map(|_| clock)
        });
        if !stretch.is_empty() || timestamp_writes.is_some() {
            let label = Some("attention");
            let mut pass = encoder
                .begin_compute_pass(&wgpu::ComputePassDescriptor { label, timestamp_writes });
            for command in *stretch {
                if let Command::Dispatch { pipeline, bindings, grid: [x, y, z] } = command {
                    pass.set_pipeline(pipeline);
                    pass.set_bind_group(0, bindings, &[]);
                    pass.dispatch_workgroups(*x, *y, *z);
                }
            }
        }
        if let Some(Command::Copy { from, from_offset, to, to_offset, bytes }) = copies.next() {
            encoder.copy_buffer_to_buffer(from, *from_offset, to, *to_offset, *bytes);
        }
    }
}
