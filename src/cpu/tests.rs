//! The two blocked kernels against their definitions. The others are plain loops, which the golden files check.

use crate::inputs::Generator;
use crate::testing::checks::assert_close;
use crate::testing::operands::{Data, run_on_cpu};
use h3run_plan::DType::{Bf16, F32};
use h3run_plan::{Attention, Heads, Kernel, Linear};

fn dot(a: &[f32], b: &[f32]) -> f64 {
    a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum()
}

fn assert_matches_on_any_threads(kernel: &Kernel<Data>, expected: &[f32]) {
    let actual = run_on_cpu(kernel, 1);
    assert_close("one thread", &actual[0], expected, 2e-6);
    assert_eq!(actual, run_on_cpu(kernel, 3));
}

#[test]
fn products_match_their_definition_across_every_edge_of_a_tile() {
    let generator = &mut Generator::new(1);
    for (dtype, [rows, cols, depth]) in
        [(F32, [1, 1, 1]), (Bf16, [1, 13, 2100]), (F32, [17, 7, 33]), (Bf16, [273, 25, 515]), (Bf16, [5, 1601, 24])]
    {
        let (x, weight) =
            (Data::random(generator, F32, [rows, depth], 1.0), Data::random(generator, dtype, [cols, depth], 1.0));
        let cells = (0..rows as usize).flat_map(|row| (0..cols as usize).map(move |col| (row, col)));
        let expected = Vec::from_iter(cells.map(|(row, col)| dot(x.row(row), weight.row(col)) as f32));
        assert_matches_on_any_threads(
            &Kernel::Linear(Linear::new(x, weight, Data::blank(F32, [rows, cols]))),
            &expected,
        );
    }
}

#[test]
fn attention_matches_its_definition() {
    let generator = &mut Generator::new(2);
    for (length, sequences, [query, key_value, size], causal) in
        [(1, 1, [1, 1, 64], false), (131, 2, [2, 2, 64], false), (200, 1, [4, 2, 128], true), (97, 2, [3, 1, 64], true)]
    {
        let qkv = Data::random(generator, F32, [length * sequences, (query + 2 * key_value) * size], 2.0);
        let head = |row: u32, index: u32| &qkv.row(row as usize)[(index * size) as usize..][..size as usize];
        let mut expected = Vec::new();
        for row in 0..length * sequences {
            let first = row / length * length;
            let visible = first..if causal { row + 1 } else { first + length };
            for index in 0..query {
                let key_head = query + index / (query / key_value);
                let weight = |key| (dot(head(row, index), head(key, key_head)) / f64::from(size).sqrt()).exp();
                let weights = Vec::from_iter(visible.clone().map(weight));
                expected.extend((0..size as usize).map(|col| {
                    let values = visible.clone().map(|key| f64::from(head(key, key_head + key_value)[col]));
                    (values.zip(&weights).map(|(value, weight)| value * weight).sum::<f64>()
                        / weights.iter().sum::<f64>()) as f32
                }));
            }
            expected.extend(&qkv.row(row as usize)[(query * size) as usize..]);
        }
        let heads = Heads { query, key_value, size };
        assert_matches_on_any_threads(&Attention { qkv, heads, sequences, causal }.into(), &expected);
    }
}
