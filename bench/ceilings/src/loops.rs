//! The loops that reach the ceilings, in each x86 instruction set.

use std::arch::x86_64::*;
use std::hint::black_box;

use crate::Loops;

/// More than the FMA units times their latency, and few enough for 16 registers.
const CHAINS: usize = 12;
const STEPS: usize = 4_000_000;
/// One stream alone does not keep a core's prefetchers busy.
const STREAMS: usize = 4;

macro_rules! loops {
    ($name:literal, $features:literal, $vector:ty, $splat:ident, $load:ident, $stream:ident, $fma:ident, $or:ident) => {{
        const WIDTH: usize = size_of::<$vector>();

        #[target_feature(enable = $features)]
        fn multiply_add(_: &mut [u8]) -> usize {
            let (factor, term) = black_box(($splat(0.5), $splat(1.0)));
            let mut chains = black_box([term; CHAINS]);
            for _ in 0..STEPS {
                for chain in &mut chains {
                    *chain = $fma(*chain, factor, term);
                }
            }
            black_box(chains);
            2 * STEPS * CHAINS * WIDTH / size_of::<f32>()
        }

        #[target_feature(enable = $features)]
        fn read(bytes: &mut [u8]) -> usize {
            let (vectors, _) = bytes.as_chunks::<WIDTH>();
            let stream_len = vectors.len() / STREAMS;
            let mut seen = [$splat(0.0); STREAMS];
            for step in 0..stream_len {
                for (stream, seen) in seen.iter_mut().enumerate() {
                    let vector = &vectors[stream * stream_len + step];
                    // SAFETY: the array is as long as a vector, and the load needs no alignment.
                    *seen = $or(*seen, unsafe { $load(vector.as_ptr().cast()) });
                }
            }
            black_box(seen);
            bytes.len()
        }

        #[target_feature(enable = $features)]
        fn copy(bytes: &mut [u8]) -> usize {
            let (vectors, _) = bytes.as_chunks_mut::<WIDTH>();
            let (from, to) = vectors.split_at_mut(vectors.len() / 2);
            for (from, to) in from.iter().zip(to) {
                // SAFETY: both arrays are as long as a vector, and whole vectors from the start of a page.
                unsafe { $stream(to.as_mut_ptr().cast(), $load(from.as_ptr().cast())) };
            }
            _mm_sfence();
            bytes.len()
        }

        Loops { name: $name, multiply_add, read, copy }
    }};
}

pub(crate) fn widest() -> Option<Loops> {
    if is_x86_feature_detected!("avx512dq") {
        Some(
            loops! { "AVX-512", "avx512dq", __m512, _mm512_set1_ps, _mm512_loadu_ps, _mm512_stream_ps, _mm512_fmadd_ps, _mm512_or_ps },
        )
    } else if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") {
        Some(
            loops! { "AVX2", "avx2,fma", __m256, _mm256_set1_ps, _mm256_loadu_ps, _mm256_stream_ps, _mm256_fmadd_ps, _mm256_or_ps },
        )
    } else {
        None
    }
}
