//! `wgmma`, `setmaxnreg` and named barriers.

use opweld_emulator::Cause::{
    Architecture, Deadlock, Divergence, Malformed, Misaligned, OutOfBounds, Race, Undefined,
    Uninitialised,
};

use crate::bench::{Bench, hopper};

const MMA: &str =
    "wgmma.mma_async.sync.aligned.m64n8k32.s32.u8.u8 {%r0, %r1, %r2, %r3}, %rd0, %rd1, 1;";
const FENCE: &str = "wgmma.fence.sync.aligned;";
const COMMIT: &str = "wgmma.commit_group.sync.aligned;";
const WAIT: &str = "wgmma.wait_group.sync.aligned 0;";

/// Both multiplicands are the start of a stage of ones, with no swizzle, so each sum is 32.
fn product(then: &str) -> Bench {
    let body = format!(
        "@%first mbarrier.init.shared.b64 [%empty], 1;
        setp.lt.u32 %p0, %t, 128; mad.lo.u32 %r4, %t, 16, %stage; mov.u32 %r5, 0x01010101;
        @%p0 st.shared.v4.u32 [%r4], {{%r5, %r5, %r5, %r5}};
        fence.proxy.async; bar.sync 0; @!%p0 bra other;
        bfe.u32 %r6, %stage, 4, 14; cvt.u64.u32 %rd0, %r6;
        or.b64 %rd0, %rd0, 0x0000001000080000; add.u64 %rd1, %rd0, 0;
        mov.u32 %r0, 0; mov.u32 %r1, 0; mov.u32 %r2, 0; mov.u32 %r3, 0;
        {FENCE} {MMA} {COMMIT} {WAIT}
        @%first mbarrier.arrive.shared.b64 _, [%empty];
        st.global.u32 [%out_t], %r3; ret;
        other: {then}"
    );
    hopper(160, &body)
}

fn changed(bench: Bench, from: &str, to: &str) -> Bench {
    assert!(bench.body.contains(from), "the kernel has no `{from}`");
    Bench { body: bench.body.replacen(from, to, 1), ..bench }
}

#[test]
fn accumulators_belong_to_a_product_until_its_wait() {
    assert_eq!(product("").passes().output(128).unwrap(), [32; 128]);
    let swapped = MMA.replace("%r0, %r1", "%r1, %r0");
    product("")
        .plant_saying(WAIT, "", Race, "reads a register")
        .plant_saying(COMMIT, "", Race, "reads a register")
        .plant_saying("aligned 0;", "aligned 1;", Race, "reads a register")
        .plant_saying(WAIT, "mov.u32 %r1, 0;", Race, "writes a register")
        .plant_saying(WAIT, "mov.u32 %r1, %r5;", Race, "writes a register")
        .plant_saying(WAIT, &format!("{FENCE} {swapped}"), Race, "a different use");
}

#[test]
fn a_move_keeps_a_register_in_flight() {
    let second = MMA.replace("%r3", "%r7");
    let renamed = changed(
        product(""),
        COMMIT,
        &format!("mov.b32 %r7, %r3; {second} mov.b32 %r3, %r7; {COMMIT}"),
    );
    assert_eq!(renamed.passes().output(128).unwrap(), [64; 128]);
    renamed.plant_saying("mov.b32 %r3, %r7;", "mov.b32 %r6, %r7; not.b32 %r6, %r6;", Race, "reads");
}

#[test]
fn a_multiplicand_in_registers_is_held_too() {
    let in_registers = changed(product(""), "%rd0, %rd1, 1", "{%r5, %r5, %r5, %r5}, %rd1, 1");
    assert_eq!(in_registers.passes().output(128).unwrap(), [32; 128]);
    in_registers
        .plant_saying(COMMIT, "add.u32 %r5, %t, 1;", Race, "writes a register")
        .plant_saying(FENCE, &format!("{FENCE} add.u32 %r5, %t, 1;"), Race, "wgmma.fence");
}

#[test]
fn registers_need_a_fence_and_shared_memory_a_proxy_fence() {
    product("")
        .plant_saying(FENCE, "", Race, "wgmma.fence")
        .plant_saying(FENCE, &format!("{FENCE} mov.u32 %r2, 0;"), Race, "wgmma.fence")
        .plant_saying("fence.proxy.async;", "", Race, "fence.proxy.async")
        .plant_saying("bar.sync 0;", "", Race, "with no barrier since")
        .plant("mov.u32 %r2, 0;", "", Uninitialised);
    changed(product(""), "fence.proxy.async; bar.sync 0;", "bar.sync 0; fence.proxy.async;")
        .passes();
}

#[test]
fn one_arrival_after_the_wait_frees_a_stage() {
    let arrive = "@%first mbarrier.arrive.shared.b64 _, [%empty];";
    product("wait(%empty, 0); st.shared.u32 [%stage_t], 0;")
        .plant_saying(WAIT, &format!("{arrive} {WAIT} ret;"), Race, "a `wgmma`")
        .plant_saying(WAIT, "bar.sync 1, 128; st.shared.u32 [%stage_t], 0;", Race, "a `wgmma`");
}

#[test]
fn a_warpgroup_acts_as_one() {
    let by_warp = "shr.u32 %r7, %t, 6; mad.wide.u32 %rd1, %r7, 16, %rd0;";
    product("")
        .plant_saying("add.u64 %rd1, %rd0, 0;", by_warp, Divergence, "disagree on a descriptor")
        .plant_saying(
            FENCE,
            "setp.ge.u32 %p1, %t, 96; @%p1 ret; wgmma.fence.sync.aligned;",
            Divergence,
            "rest of its warpgroup",
        );
    Bench { target: "sm_90", ..product("") }.fails(Architecture);
}

#[test]
fn descriptors_are_checked() {
    product("")
        .plant("bfe.u32 %r6, %stage, 4, 14", "shr.u32 %r6, %stage, 4", Undefined)
        .plant("%rd1, %rd0, 0;", "%rd1, %rd0, 248;", Uninitialised)
        .plant("0x0000001000080000", "0x0000001001000000", OutOfBounds)
        .plant("%rd1, %rd0, 0;", "%rd1, %rd0, 0x4000000000000008;", Misaligned);
}

#[test]
fn warpgroups_trade_the_registers_that_their_block_has() {
    let body = "setp.lt.u32 %p0, %t, 256;
        @%p0 setmaxnreg.inc.sync.aligned.u32 240; @!%p0 setmaxnreg.dec.sync.aligned.u32 24;";
    let bench = Bench { bounds: ".maxntid 384 .minnctapersm 1", ..hopper(384, body) };
    bench
        .plant("u32 24;", "u32 32;", Deadlock)
        .plant("u32 240", "u32 160", Undefined)
        .plant("u32 24;", "u32 28;", Malformed)
        .plant("%t, 256", "%t, 224", Divergence);
    Bench { bounds: ".reqntid 384", ..bench }.fails(Undefined);
}

#[test]
fn a_named_barrier_orders_only_the_warps_that_meet_there() {
    let body = "shr.u32 %r0, %t, 6; add.u32 %r0, %r0, 1;
        xor.b32 %r1, %t, 32; mad.lo.u32 %r1, %r1, 4, %s;
        st.shared.u32 [%s_t], %t; bar.sync %r0, 64; ld.shared.u32 %r2, [%r1];";
    hopper(128, body)
        .plant("%t, 32", "%t, 64", Race)
        .plant("bar.sync", "bar.arrive", Race)
        .plant_saying("sync %r0", "sync 1", Race, "the last round of barrier 1")
        .plant("%r0, 64", "%r0, 96", Divergence)
        .plant("%r0, 64", "%r0, 48", Undefined);
}
