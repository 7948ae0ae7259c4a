//! The rules of plans and steps, and the counting of bytes.

use std::sync::Arc;

use rorqual_ops::cases::random;
use rorqual_ops::*;

const CAPACITY: Capacity = Capacity {
    sequences: 2,
    pages: 3,
};

/// Embeds, projects, attends, routes, mixes experts, and picks from the last row.
fn model(phase: Phase) -> Plan {
    let mut rng = fastrand::Rng::with_seed(1);
    let mut matrix = |shape| random::matrix(&mut rng, Format::Q8_0, shape);
    let shape = Shape {
        phase,
        rows: 20,
        context: 300,
    };
    let mut plan = Plan::new(shape, Precision::Fast);
    let (table, embedded) = (matrix([1, 100, 64]), plan.buffer(64));
    plan.push(Embed {
        table: table.clone(),
        scale: 1.0,
        output: embedded,
    });
    let parts = plan.project(embedded, &[&matrix([1, 64, 64]), &matrix([1, 8, 64])]);
    let [attended, experts, weights, mixed] = [64, 2, 2, 64].map(|width| plan.buffer(width));
    plan.push(Attention {
        queries: parts[0],
        keys: embedded,
        values: embedded,
        biases: None,
        norms: None,
        head_width: 32,
        rope: Rope {
            frequencies: [0.1; 16].into(),
            pairing: Pairing::Halves,
        },
        scale: 1.0,
        cache: Arc::new(Cache {
            retention: Retention::Paged { ratio: 1 },
            format: CacheFormat::F16,
            width: 128,
        }),
        output: attended,
    });
    plan.push(Route {
        logits: parts[1],
        scoring: Scoring::Softmax,
        choice: Choice::Best { bias: None },
        scale: 1.0,
        experts,
        weights,
    });
    plan.push(Experts {
        input: attended,
        experts,
        weights,
        networks: SwiGlu {
            gate: matrix([8, 32, 64]),
            up: matrix([8, 32, 64]),
            down: matrix([8, 64, 32]),
            limit: f32::INFINITY,
        },
        shared: None,
        forecast: None,
        output: mixed,
    });
    let last = plan.buffer_of(1, 64);
    plan.push(LastRow {
        input: mixed,
        output: last,
    });
    let logits = plan.project(last, &[&table])[0];
    plan.push(Pick { logits, draw: None });
    plan
}

#[track_caller]
fn assert_refused(result: Result<()>, words: &str) {
    let message = result.expect_err(words).to_string();
    assert!(message.contains(words), "`{message}` lacks `{words}`");
}

#[test]
fn each_broken_rule_of_a_plan_is_named() {
    macro_rules! edit {
        ($plan:ident, $index:literal, $kind:ident) => {
            match &mut $plan.ops[$index] {
                Op::$kind(op) => op,
                _ => unreachable!(),
            }
        };
    }
    let broken = |words, damage: fn(&mut Plan)| {
        let mut plan = model(Phase::Decode);
        plan.check().unwrap();
        damage(&mut plan);
        assert_refused(plan.check(), words);
    };
    broken("no step fits", |p| p.shape.context = 0);
    broken("read before it is written", |p| p.ops.swap(0, 1));
    broken("written twice", |p| p.ops.push(p.ops[0].clone()));
    broken("not part of a buffer", |p| edit!(p, 7, Pick).logits.id = 99);
    broken("not part of a buffer", |p| {
        edit!(p, 7, Pick).logits.start = 32
    });
    broken("only part", |p| edit!(p, 0, Embed).output.width = 32);
    broken("does not start at", |p| edit!(p, 3, Route).logits.start = 8);
    broken("rows instead of", |p| p.buffers[0].rows = 1);
    broken("Route over 8", |p| edit!(p, 3, Route).logits.width = 7);
    broken("chooses 2 of 1", |p| edit!(p, 3, Route).logits.width = 1);
    broken("rotary width", |p| edit!(p, 2, Attention).head_width = 64);
    broken("`values`", |p| edit!(p, 2, Attention).values.width = 32);
    broken("multiple of 32", |p| {
        edit!(p, 1, Project).matrices.reverse()
    });
    broken("multiple of 0", |p| edit!(p, 1, Project).groups = 0);
    broken("limit", |p| edit!(p, 4, Experts).networks.limit = f32::NAN);
    broken("[8, 64, 32] instead of [8, 32, 64]", |p| {
        let networks = &mut edit!(p, 4, Experts).networks;
        networks.up = networks.down.clone();
    });
    broken("test: its size is 6799 instead of 6800", |p| {
        let short = crate::matrix(Format::Q8_0, [100, 64], vec![0; 6799], Vec::new());
        edit!(p, 0, Embed).table = short;
    });
}

/// Damages each operation of one kind in a case's plan, which must then be refused.
macro_rules! assert_rule {
    ($case:literal, $words:literal, $kind:ident($op:ident) => $damage:expr) => {
        let case = cases::all()
            .into_iter()
            .find(|case| case.name.starts_with($case));
        let mut plan = case.expect($case).plan();
        for op in &mut plan.ops {
            if let Op::$kind($op) = op {
                $damage;
            }
        }
        assert_refused(plan.check(), $words);
    };
}

fn with(cache: &mut Arc<Cache>) -> &mut Cache {
    Arc::make_mut(cache)
}

#[test]
fn each_broken_rule_of_a_layer_is_named() {
    assert_rule!("hyper_connect/collapse", "no mixer", HyperConnect(op) => op.weighting = Weighting::Own);
    assert_rule!("hyper_connect/collapse", "`weighting`", HyperConnect(op) => op.weighting = Weighting::Carried(op.streams));
    assert_rule!("engram/folded", "`recalled`", Engram(op) => op.recalled = op.streams);
    assert_rule!("join/mixed", "sum of 0", Join(op) => op.parts[0].clear());
    assert_rule!("join/mixed", "`parts`", Join(op) => op.parts[1][1].width = 16);
    assert_rule!("project/group_starts", "instead of [1, 1536, 96]", Project(op) => op.input.width /= 2);
    assert_rule!("route/groups_256", "multiple of 7", Route(op) => if let Choice::InGroups { groups, .. } = &mut op.choice { *groups = 7 });
    assert_rule!("route/groups_256", "from 9 of 8", Route(op) => if let Choice::InGroups { kept, .. } = &mut op.choice { *kept = 9 });
    assert_rule!("attention/biases", "a bias", Attention(op) => op.biases.as_mut().unwrap().reverse());
    assert_rule!("store/ratio_1", "norm's weights", Store(op) => op.norm.as_mut().unwrap().norm.weight = [1.0; 160].into());
    assert_rule!("store/ratio_1", "groups of 32, 64", Store(op) => with(&mut op.cache).format = CacheFormat::Fp8 { group: 16, tail: 0 });
    assert_rule!("store/ratio_1", "whole span", SparseAttention(op) => op.whole_span = true);
    assert_rule!("latent_attention/dense", "Hadamard", Store(op) => op.hadamard = true);
    assert_rule!("latent_attention/dense", "`queries`", LatentAttention(op) => op.heads = 2);
    assert_rule!("latent_attention/dense", "multiple of 0", LatentAttention(op) => op.heads = 0);
    assert_rule!("recall/own", "history of 1", Recall(op) => op.back = 1);
    assert_rule!("select/within", "power of two", Select(op) => op.within.as_mut().unwrap().size = 6);
    assert_rule!("pick/draw_masked", "`allowed`", Pick(op) => op.logits.width = 200);
    assert_rule!("pick/draw_reported", "from 19 tokens", Pick(op) => op.logits.width = 19);
}

#[test]
fn only_part_of_a_ring_or_a_whole_page_is_saved_and_restored() {
    let plan = cases::all()
        .into_iter()
        .find(|case| case.name.starts_with("store/ratio_1"));
    let (plan, mut backend) = (plan.unwrap().plan(), reference::Reference::default());
    backend.load(&plan, CAPACITY, &|_| {}).unwrap();
    let [pages, rings] = plan.caches()[..] else {
        panic!()
    };
    let run = |cache: &Arc<Cache>, rows| {
        [CacheRun {
            cache: cache.clone(),
            rows,
        }]
    };
    let mut bytes = Vec::new();
    for (cache, rows) in [
        (pages, 0..255),
        (pages, 1..257),
        (pages, 768..1024),
        (rings, 30..33),
        (rings, 64..65),
    ] {
        assert_refused(
            backend.save(&run(cache, rows), &mut bytes),
            "one whole page",
        );
    }
    let stranger = run(&Arc::new(**rings), 0..1);
    assert_refused(backend.save(&stranger, &mut bytes), "not loaded");
    backend.save(&run(rings, 62..64), &mut bytes).unwrap();
    assert_refused(
        backend.restore(&run(rings, 0..1), &bytes),
        "size of the saved rows",
    );
    backend.restore(&run(rings, 0..2), &bytes).unwrap();
}

#[test]
fn each_broken_rule_of_a_step_is_named() {
    let sound = [(0, &[2, 0][..], 250), (1, &[1][..], 0)].map(|(slot, pages, position)| Span {
        slot,
        pages,
        position,
        tokens: &[99; 7],
    });
    let plan = model(Phase::Decode);
    plan.check_step(&sound, CAPACITY).unwrap();
    assert_refused(plan.check_step(&[], CAPACITY), "a step of 0 rows");
    let mut twice = plan.clone();
    twice.ops.push(plan.ops[7].clone());
    twice.check().unwrap();
    assert_refused(twice.check_step(&sound, CAPACITY), "only once");
    let prompt = model(Phase::Prompt);
    assert_refused(prompt.check_step(&sound, CAPACITY), "2 sequences");
    let broken = |words, damage: fn(&mut [Span; 2])| {
        let mut step = sound;
        damage(&mut step);
        assert_refused(plan.check_step(&step, CAPACITY), words);
    };
    broken("a step of 21 rows", |s| s[0].tokens = &[0; 14]);
    broken("a span has 0 rows", |s| s[1].tokens = &[]);
    broken("a span has 17 rows", |s| {
        (s[0].tokens, s[1].tokens) = (&[0; 17], &[0])
    });
    broken("token id 100", |s| s[1].tokens = &[100]);
    broken("slot 2 is outside", |s| s[1].slot = 2);
    broken("two spans have slot 0", |s| s[1].slot = 0);
    broken("301 tokens pass", |s| s[0].position = 294);
    broken("pass the context", |s| s[0].position = usize::MAX);
    broken("1 pages instead of 2", |s| s[0].pages = &[2]);
    broken("page 3 is outside", |s| s[0].pages = &[3, 0]);
}

#[test]
fn bytes_count_tied_weights_once_and_only_the_routed_experts() {
    let plan = model(Phase::Decode);
    let row = 68;
    let (table, projections, expert, frequencies) = (100 * row, 72 * row, 96 * row, 64);
    let cache = 3 * 256 * 128 * 2;
    assert_eq!(
        plan.resident_bytes(CAPACITY),
        table + projections + 8 * expert + frequencies + cache
    );
    let always = projections + frequencies + table;
    assert_eq!(plan.weight_bytes_read(1), always + row + 2 * expert);
    // A second row finds a quarter of its experts already read.
    assert_eq!(plan.weight_bytes_read(2), always + 2 * row + 7 * expert / 2);
}
