//! Tensor copies: their bytes, their bounds, and when their boxes may be touched.

use opweld_emulator::Cause::{Deadlock, Misaligned, OutOfBounds, Race, Undefined, Uninitialised};
use opweld_emulator::Swizzle;

use crate::bench::{Bench, hopper};

const LOAD: &str = "@%first cp.async.bulk.tensor.2d.shared::cluster.global.tile\
    .mbarrier::complete_tx::bytes [%stage+0], [%from, {0, 2}], [%full];";

fn load() -> Bench {
    let body = format!(
        "fence.proxy.tensormap::generic.acquire.sys [%from], 128; prefetch.tensormap [%from];
        @%first mbarrier.init.shared.b64 [%full], 1; bar.sync 0;
        @%first mbarrier.arrive.expect_tx.shared.b64 _, [%full], 1024;
        {LOAD}
        wait(%full, 0); ld.shared.u32 %r0, [%stage_t]; st.global.u32 [%out_t], %r0;"
    );
    hopper(256, &body)
}

fn store() -> Bench {
    hopper(
        256,
        "st.shared.u32 [%stage_t], %t; fence.proxy.async.shared::cta; bar.sync 0; @!%first ret;
        cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%to, {0, 0}], [%stage];
        cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;
        st.shared.u32 [%stage], 1;",
    )
}

#[test]
fn a_box_arrives_swizzled_and_is_counted() {
    let outcome = load().passes();
    assert_eq!(outcome.output(256).unwrap(), Vec::from_iter(64..320));
    let counts = outcome.traffic.buffers[0].counts;
    assert_eq!((counts.loaded, counts.sectors), (1024, 32));
    let swizzled = Bench { swizzle: Swizzle::Bytes128, ..load() }.passes();
    let expected = (0..256).map(|word| 64 + (word ^ (word / 32 * 4)));
    assert_eq!(swizzled.output(256).unwrap(), Vec::from_iter(expected));
}

#[test]
fn a_load_must_be_waited_for_with_its_exact_size() {
    load()
        .plant_saying("wait(%full, 0);", "bar.sync 0;", Race, "a tensor load has written it")
        .plant_saying("], 1024", "], 1040", Deadlock, "0 of 1 arrivals and 16 bytes")
        .plant_saying("], 1024", "], 1008", Deadlock, "-16 bytes")
        .plant_saying(LOAD, &[LOAD, &LOAD.replace("+0", "+1024")].concat(), Race, "too many")
        .plant_saying("wait(%full, 0);", "ret;", Race, "may exit while a tensor load")
        .plant_saying("wait(%full, 0);", "mbarrier.inval.shared.b64 [%full];", Race, "not waited");
}

#[test]
fn a_stage_is_refilled_only_once_it_has_been_read() {
    let refill = format!(
        "bar.sync 1; @%first mbarrier.arrive.expect_tx.shared.b64 _, [%full], 1024; {LOAD}"
    );
    let body = format!("{} {refill} wait(%full, 1);", load().body);
    let late_read = "bar.sync 1; ld.shared.u32 %r0, [%stage_t];";
    Bench { body, ..load() }.plant_saying("bar.sync 1;", late_read, Race, "has read it");
}

#[test]
fn boxes_and_maps_are_checked() {
    load()
        .plant("%stage+0", "%stage+64", Misaligned)
        .plant("%stage+0", "%stage+3200", OutOfBounds)
        .plant("{0, 2}", "{2, 2}", Misaligned)
        .plant("[%from, {", "[%in, {", Undefined)
        .plant("[%from, {", "[%to, {", Uninitialised);
    store().plant("{0, 0}", "{0, -1}", OutOfBounds).plant(
        "u32 [%stage_t]",
        "u16 [%stage_t]",
        Uninitialised,
    );
}

#[test]
fn a_store_needs_a_proxy_fence_before_it_and_a_wait_after() {
    assert_eq!(store().passes().output(256).unwrap(), Vec::from_iter(0..256));
    let fence = "fence.proxy.async.shared::cta;";
    let both = format!("{fence} bar.sync 0;");
    Bench { body: store().body.replace(&both, &format!("bar.sync 0; @%first {fence}")), ..store() }
        .passes();
    let reuse = "st.shared.u32 [%stage], 1;";
    store()
        .plant_saying(fence, "", Race, "fence.proxy.async")
        .plant_saying(fence, &format!("@%first {fence}"), Race, "fence.proxy.async")
        .plant_saying("read 0", "read 1", Race, "a tensor store of thread 0 has read it")
        .plant("cp.async.bulk.commit_group;", "", Race)
        .plant_saying("cp.async.bulk.commit_group;", "ret;", Race, "may exit")
        .plant_saying(reuse, "ld.global.u32 %r0, [%out];", Race, "has written it");
    let body = store().body.replace(".read 0;", " 0; ld.global.u32 %r0, [%out];");
    Bench { body, ..store() }.passes();
}
