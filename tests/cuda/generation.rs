//! The generator on CUDA.

use tenon::{Engine, Generator, Prompt, RequestOptions};

use crate::common::*;
use crate::shared_cuda;

#[test]
#[ignore = "needs a card or the emulator"]
fn requests_that_share_steps_give_the_greedy_tokens_of_the_cpu() {
    let (_shared, cuda) = shared_cuda();
    let options =
        RequestOptions { max_tokens: 6, temperature: Some(0.0), ignore_end_tokens: true, ..Default::default() };
    for name in ["llama32", "kimi-linear"] {
        let answers = |engine: &Engine| {
            let generator = Generator::new(&engine.load(fixture(name), EXACT).unwrap(), Default::default()).unwrap();
            let start = |count| generator.start(Prompt::Tokens(&random_tokens(1, count, 100)), &options).unwrap();
            [3, 7].map(start).map(|request| {
                std::iter::from_fn(|| request.pull().unwrap()).map(|piece| piece.token).collect::<Vec<_>>()
            })
        };
        let expected = answers(&engine());
        assert_eq!((answers(&cuda), expected.concat().len()), (expected, 12), "{name}");
    }
}
