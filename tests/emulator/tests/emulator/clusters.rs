//! Blocks that run together, and reach each other's shared memory.

use opweld_emulator::Cause::{BadLaunch, OutOfBounds, Race, Undefined, Uninitialised};

use crate::bench::{Bench, hopper};

const SYNC: &str = "barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;";

/// Two clusters of two blocks. `%r7` is the rank of the other one.
fn pairs(body: &str) -> Bench {
    let body = format!("mov.u32 %r7, %cluster_ctarank; xor.b32 %r7, %r7, 1; {body}");
    Bench { bounds: ".explicitcluster .reqnctapercluster 2", ..hopper(32, &body).blocks(4) }
}

#[test]
fn a_grid_is_made_of_whole_clusters() {
    let body =
        "mov.u32 %r0, %clusterid.x; mov.u32 %r1, %cluster_nctarank; mad.lo.u32 %r0, %r0, %r1, %r7;
        mad.wide.u32 %rd0, %b, 4, %out; st.global.u32 [%rd0], %r0;";
    assert_eq!(pairs(body).passes().output(4).unwrap(), [1, 0, 3, 2]);
    pairs("").blocks(3).fails(BadLaunch);
    Bench { bounds: ".explicitcluster", ..pairs("") }.fails(BadLaunch);
    Bench { bounds: ".reqnctapercluster 16", ..pairs("").blocks(16) }.fails(BadLaunch);
}

#[test]
fn another_block_is_read_only_while_it_is_known_to_run() {
    let read = "ld.shared::cluster.u32 %r1, [%r0];";
    let bench = pairs(&format!(
        "st.shared.u32 [%s_t], %b; mapa.shared::cluster.u32 %r0, %s_t, %r7;
        {SYNC} {read} {SYNC}
        mad.wide.u32 %rd0, %b, 4, %out; st.global.u32 [%rd0], %r1;"
    ));
    assert_eq!(bench.passes().output(4).unwrap(), [1, 0, 3, 2]);
    bench
        .plant_saying(SYNC, "", Race, "may not have started")
        .plant_saying("arrive.aligned", "arrive.relaxed.aligned", Race, "has written it")
        .plant_saying(&format!("{read} {SYNC}"), read, Race, "has exited")
        .plant("barrier.cluster.arrive.aligned;", "", Undefined)
        .plant("ld.shared::cluster", "ld.shared", OutOfBounds)
        .plant("%s_t, %r7", "%s_t, 2", Uninitialised);
}

/// Block 0 loads a box for both, and may not leave before block 1 has said that it has read it.
fn multicast() -> Bench {
    pairs(
        "@%first mbarrier.init.shared.b64 [%full], 1; @%first mbarrier.init.shared.b64 [%empty], 1;
        fence.mbarrier_init.release.cluster;
        barrier.cluster.arrive.relaxed; barrier.cluster.wait;
        @!%first ret; setp.eq.u32 %p0, %r7, 1;
        mbarrier.arrive.expect_tx.shared.b64 _, [%full], 1024;
        @%p0 cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster
            [%stage], [%from, {0, %b}], [%full], 3;
        wait(%full, 0);
        ld.shared.u32 %r1, [%stage]; mad.wide.u32 %rd0, %b, 4, %out; st.global.u32 [%rd0], %r1;
        mapa.shared::cluster.u32 %r0, %empty, %r7;
        mbarrier.arrive.release.cluster.shared::cluster.b64 _, [%r0];
        wait(%empty, 0);",
    )
}

#[test]
fn a_load_and_an_arrival_can_reach_another_block() {
    assert_eq!(multicast().passes().output(4).unwrap(), [0, 0, 64, 64]);
    multicast()
        .plant_saying("fence.mbarrier_init.release.cluster;", "", Race, "has initialised")
        .plant_saying("wait(%empty, 0);", "", Race, "exit");
}
