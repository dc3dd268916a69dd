//! Barriers in shared memory: their counts, their phases, and what they put in order.

use opweld_emulator::Cause::{Deadlock, Race, Undefined, Uninitialised};

use crate::bench::{Bench, hopper};

/// Warp 0 hands warp 1 the numbers below 5 through one word, and warp 1 adds them up.
fn pipeline() -> Bench {
    hopper(
        64,
        "@%first mbarrier.init.shared.b64 [%full], 1;
        @%first mbarrier.init.shared.b64 [%empty], 32;
        bar.sync 0;
        mov.u32 %r0, 0; mov.u32 %r3, 0;
        setp.ge.u32 %p0, %t, 32; @%p0 bra consume; @!%first ret;
        produce: and.b32 %r1, %r0, 1; xor.b32 %r1, %r1, 1;
            wait(%empty, %r1);
            st.shared.u32 [%s], %r0; mbarrier.arrive.shared.b64 _, [%full];
            add.u32 %r0, %r0, 1; setp.lt.u32 %p1, %r0, 5; @%p1 bra produce;
        ret;
        consume: and.b32 %r1, %r0, 1;
            wait(%full, %r1);
            ld.shared.u32 %r2, [%s]; mbarrier.arrive.release.cta.shared.b64 _, [%empty];
            add.u32 %r3, %r3, %r2;
            add.u32 %r0, %r0, 1; setp.ne.u32 %p1, %r0, 5; @%p1 bra consume;
        st.global.u32 [%out], %r3;",
    )
}

#[test]
fn a_stage_is_read_only_between_its_wait_and_its_release() {
    assert_eq!(pipeline().passes().output(1).unwrap(), [10]);
    let read = "ld.shared.u32 %r2, [%s];";
    let release = "mbarrier.arrive.release.cta.shared.b64 _, [%empty];";
    pipeline()
        .plant_saying("wait(%full, %r1);", "", Race, "has written it")
        .plant_saying(&format!("{read} {release}"), &format!("{release} {read}"), Race, "has read")
        .plant("wait(%empty, %r1);", "", Race);
}

#[test]
fn a_wait_that_is_not_repeated_orders_nothing() {
    let once = "mbarrier.try_wait.parity.shared.b64 %p2, [%full], %r1;";
    pipeline().plant_saying("wait(%full, %r1);", once, Race, "has written it");
}

#[test]
fn a_wait_that_cannot_end_is_reported_with_its_barrier() {
    pipeline()
        .plant_saying("[%empty], 32", "[%empty], 33", Deadlock, "phase 0 lacks 1 of 33 arrivals")
        .plant_saying("ne.u32 %p1, %r0, 5", "ne.u32 %p1, %r0, 6", Deadlock, "phase 5 lacks 1 of 1")
        .plant("xor.b32 %r1, %r1, 1;", "", Deadlock);
}

#[test]
fn arrivals_are_counted_exactly() {
    pipeline()
        .plant_saying("[%empty], 32", "[%empty], 31", Race, "too many arrivals")
        .plant("_, [%full];", "_, [%full], 2;", Undefined)
        .plant("[%full], 1;", "[%full], 0;", Undefined);
}

#[test]
fn an_mbarrier_lives_from_its_init_to_its_inval() {
    pipeline()
        .plant("@%first mbarrier.init.shared.b64 [%full], 1;", "", Uninitialised)
        .plant_saying("bar.sync 0;", "", Race, "has initialised");
    let inval = "mbarrier.inval.shared.b64 [%full];";
    let reuse = "st.shared.u32 [%full], 0;";
    hopper(1, &format!("mbarrier.init.shared.b64 [%full], 1; {inval} {reuse}"))
        .plant(inval, "", Undefined)
        .plant(inval, "mbarrier.init.shared.b64 [%full], 1;", Undefined)
        .plant(reuse, "mbarrier.arrive.shared.b64 _, [%full];", Uninitialised);
}

#[test]
fn a_waiter_may_not_skip_a_phase_that_it_knows_nothing_of() {
    let body = "@%first mbarrier.init.shared.b64 [%full], 1; bar.sync 0;
        setp.ge.u32 %p0, %t, 32; @%p0 bra late; @!%first ret;
        mbarrier.arrive.shared.b64 _, [%full]; wait(%full, 0); bar.arrive 1, 64;
        mbarrier.arrive.shared.b64 _, [%full]; ret;
        late: bar.sync 1, 64; wait(%full, 1);";
    hopper(64, body).plant_saying("bar.sync 1, 64;", "bar.arrive 1, 64;", Race, "two phases ahead");
}

#[test]
fn one_lane_arrives_for_its_warp_only_after_a_barrier() {
    let body = "@%first mbarrier.init.shared.b64 [%full], 1; bar.sync 0;
        setp.ge.u32 %p0, %t, 32; @%p0 bra read;
        st.shared.u32 [%s_t], %t; bar.warp.sync -1;
        elect.sync _|%p1, -1; @%p1 mbarrier.arrive.shared.b64 _, [%full]; ret;
        read: wait(%full, 0); ld.shared.u32 %r0, [%s+20];";
    hopper(64, body).plant("bar.warp.sync -1;", "", Race);
}

#[test]
fn lanes_of_one_warp_can_wait_for_each_other() {
    let body = "@%first mbarrier.init.shared.b64 [%full], 2; bar.sync 0;
        @!%first bra other;
        mbarrier.arrive.shared.b64 %rd0, [%full];
        poll: mbarrier.test_wait.shared.b64 %p0, [%full], %rd0; @!%p0 bra poll;
        ld.shared.u32 %r0, [%s]; st.global.u32 [%out], %r0; ret;
        other: st.shared.u32 [%s], 7; mbarrier.arrive.shared.b64 _, [%full];";
    assert_eq!(hopper(2, body).passes().output(1).unwrap(), [7]);
}

#[test]
fn an_mbarrier_can_wait_for_copies() {
    let body = "@%first mbarrier.init.shared.b64 [%full], 64; bar.sync 0;
        cp.async.ca.shared.global [%s_t], [%in_t], 4;
        cp.async.mbarrier.arrive.noinc.shared.b64 [%full];
        wait(%full, 0); ld.shared.u32 %r0, [%s+160]; st.global.u32 [%out], %r0;";
    assert_eq!(hopper(64, body).passes().output(1).unwrap(), [40]);
    hopper(64, body).plant(".noinc", "", Deadlock).plant("wait(%full, 0);", "bar.sync 0;", Race);
}
