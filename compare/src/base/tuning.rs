//! Every number that was chosen by looking at runs, with its reason.
//!
//! `cargo run --release --example margins -- TARGET GOLDEN` prints how near a pair of runs comes to each of the
//! judge's limits. The labs in `fixtures/labs/` hold them against healthy and faulty runs.

// The judge.

/// How many times its expected error the typical row of a product, a norm or a sum may be off.
pub const ROW_WISE_LIMIT: f32 = 2.3;
/// The same for code that is seen less well: attention, a scan, a sum over experts, anything unknown.
pub const MIXING_LIMIT: f32 = 3.2;
/// A single row may be further off than the typical one, by this many times those factors. The median of `n` rows gets
/// the `√n`-th root of that.
pub const ROW_TAIL: f32 = 2.0;
/// The same once an op that keeps tokens apart has shown, in its first step, that it does not magnify error.
pub const CALIBRATED_TAIL: f32 = 1.15;
/// A row's error that is estimated from a few sums may come out this many times too large.
pub const SKETCHED_ROW_LUCK: f32 = 1.5;
/// A sketched row of attention is a doubt if it is this many times further off than the usual one. Healthy rows reach 9.
pub const SKETCHED_ROW_LEAD: f32 = 12.0;
/// The same for the median of so many neighbours, as a wrong tile has. Healthy ones reach 3.
pub const ROWS_IN_A_STRETCH: usize = 8;
pub const SKETCHED_STRETCH_LEAD: f32 = 4.0;
/// Beyond this error, one token's row gets only `ROW_TAIL` times those factors, where the op keeps tokens apart.
pub const LARGE_ROW_ERROR: f32 = 0.75;
/// A row of a sum may come right up to the errors of its terms together, and must not seem near its limit then.
pub const ROOM_ABOVE_BOUND: f32 = 1.25;
/// A row of a sum that is further off than this is added up again, and may be this far from its own terms.
pub const FAR_OFF_ROW: f32 = 0.1;
/// How much further than its tensor's limit one channel may be off. Trained weights magnify a few channels greatly.
pub const CHANNEL_TAIL: f32 = 10.0;
/// A sketch's bucket of `n` channels gets `√n` times less than that, down to this. Healthy ones come to under half of it.
pub const LEAST_BUCKET_TAIL: f32 = 2.5;
/// A kernel writes its result in tiles of at least this many channels, which fall into as many neighbouring buckets.
pub const BUCKETS_IN_A_TILE: usize = 8;
/// A tile of a product or a norm is wrong if it is this many times further off than the rest of the row, and this many
/// times its expected error. Healthy ones reach 0.6 of both together.
pub const TILE_LEAD: f32 = 5.0;
pub const TILE_LIMIT: f32 = 4.0;
/// A convolution's result is an average over many neighbours and channels, so no pixel or channel of it stands out by
/// more than this many times its limit.
pub const CONVOLUTION_TAIL: f32 = 3.5;
/// This share of the error that a classifier is given may come out as a gain of all its logits.
pub const CLASS_GAIN_SHARE: f32 = 0.9;
/// Guidance whose factors are not known may multiply the error of the predictions by this much.
pub const UNSEEN_GUIDANCE: f32 = 16.0;
/// A value of a denoising loop is a weighted sum if its terms leave no more than this share of it unexplained.
pub const BLEND_RESIDUAL: f32 = 0.05;
/// The target has other factors in such a sum if its own leave this many times less over than the golden run's.
pub const OTHER_FACTORS: f32 = 3.0;
/// Noise that differs has been used if another value of its step is this far off.
pub const USED_NOISE: f32 = 0.1;
/// Two timesteps are the same if they are within this share, as when two devices work a schedule out in float32.
pub const SAME_TIMESTEP: f32 = 2e-6;
/// Rounding has no direction, so only this share of a row-wise op's limit may be a gain or an offset.
pub const ROW_WISE_DIRECTED_SHARE: f32 = 0.05;
/// The same for other code, where noise that passes through a softmax or a gate does take a direction.
pub const MIXING_DIRECTED_SHARE: f32 = 0.35;
/// The same for a norm over a picture, which has no gate, but whose flat parts share their rounding.
pub const PICTURE_NORM_DIRECTED_SHARE: f32 = 0.15;
/// An activation whose result is `n` times smaller than its input magnifies error by this share of `√n`, beyond its limit.
pub const ACTIVATION_SHARE: f32 = 0.5;
/// An adapter's own products may be off by this share of what it adds, before it counts as missing or wrongly scaled.
pub const ADAPTER_SHARE: f32 = 0.1;
/// A softmax turns an absolute error in its scores into a relative one. In attention, that multiplies the error by
/// this share of the size of q times the size of k.
pub const SCORE_SHARE: f32 = 0.3;
/// Code that is seen less well rounds several times: as much as this many roundings together.
pub const HIDDEN_ROUNDINGS: f32 = 2.0;
/// Where nothing upstream was recorded, a healthy model may have gathered this many roundings.
pub const UNRECORDED_ROUNDINGS: f32 = 32.0;
/// With inputs that are 1% off, up to this many percent of a router's choices may be others.
pub const FLIPS_PER_ERROR: f32 = 6.0;
/// More flips than that are a finding once luck would give them less than once in `e` to this power.
pub const FLIP_EVIDENCE: f32 = 14.0;
/// A choice is a near-tie if its margin is within this many times the typical error of the scores.
pub const TIE_MARGIN: f32 = 10.0;
/// Two tokens are no near-tie if their margins in the two runs add up to this many nats, whatever the error.
pub const WIDE_MARGIN: f32 = 3.0;
/// A token's logits may be this many times further off than the errors of all ops together.
pub const OUTPUT_LIMIT: f32 = 5.0;
/// A token's row in a product or a norm is a near miss from this error on, if that is this share of its limit.
/// Healthy rows rarely reach both, and a fault of 15% in one row reaches two thirds of its limit or more.
pub const NEAR_MISS_ERROR: f32 = 0.05;
pub const NEAR_MISS_SHARE: f32 = 0.5;
/// A near miss is a doubt if its token's logits are this many times further off than the usual token's.
pub const OUTPUT_STANDS_OUT: f32 = 3.0;
/// A row of a product, a norm or bounded attention is a doubt if it is this far off, and its error has grown this many
/// times more than that of any sound row of the op. It must be over `ROW_WISE_LIMIT` too: a trained model's healthy
/// rows come near this lead.
pub const LONE_ROW_ERROR: f32 = 0.15;
pub const LONE_ROW_LEAD: f32 = 2.0;
/// That takes so many sound rows.
pub const ROWS_THAT_SHOW_A_TAIL: usize = 32;
/// Under this many rows, one token's luck does not average out, and the next steps are asked as well.
pub const ENOUGH_ROWS: usize = 8;
/// A token that is repeated has much the same luck each time, so it counts this many times at most.
pub const REPEATS_COUNTED: usize = 2;
/// A parameter's gradient is one sum over many tokens, and has as little luck as the median of this many rows.
pub const ROWS_OF_A_GRADIENT: usize = 64;
/// A fault in a kernel shows in this many steps in a row.
pub const STEPS_POOLED: usize = 4;
/// A fault in a router shows in the choices of this many steps.
pub const STEPS_OF_FLIPS: usize = 32;
/// A router is known to take its best scores once the golden run has done so for this many tokens.
pub const ROWS_THAT_SHOW_A_ROUTER: usize = 64;
/// Pooled effects are judged from this many rows on. With fewer, luck has a long tail.
pub const FEWEST_POOLED_ROWS: usize = 16;
/// Pooled effects get this many times the room for luck that one tensor's rows would. The layers see the same tokens.
pub const POOLED_LUCK: f32 = 1.5;
/// Luck may move the effect of one row by this many times the median distance of the rows from their median.
pub const SCATTER_LIMIT: f32 = 8.0;
/// Rows that are alike scatter little and share their luck, so they keep this share of the room for it.
pub const LEAST_LUCK: f32 = 1.0 / 3.0;
/// After a finding, a value has inherited it if it is this many times further off than any value before.
pub const INHERITED_ERROR: f32 = 1.5;
/// One request is said to be wrong alone if it comes this many times nearer to its limit than any other.
pub const LONE_REQUEST_LEAD: f32 = 2.0;
/// Attention that can only be bounded may be this many times further off than in its first step, for the same error
/// going in. That is never more than `MIXING_LIMIT`.
pub const BOUNDED_ATTENTION_LIMIT: f32 = 2.0;
/// Such a bound is loose where an error of this size would pass although it lasts.
pub const LOOSE_BOUND: f32 = 0.5;
/// Bounded attention that leaves a request this far off, and further than its own inputs explain, is a doubt.
pub const NEAR_MISS: f32 = 0.1;
/// So is any one row that it leaves this far off, and so many times further than its inputs explain.
pub const GROSS_ROW_OF_ATTENTION: f32 = 0.25;
pub const GROSS_ROW_GROWTH: f32 = 2.0;
/// A sketch may understate one row's error by this share, so those two errors count from a little less.
pub const SKETCH_UNDERSTATES: f32 = 0.1;
/// Two spikes in a row were luck once a later step has less than this share of their error.
pub const SPIKE_HAS_PASSED: f32 = 0.8;
/// A flip of experts loosens every limit for a token or a few, which is no doubt. More steps than this are one.
pub const STEPS_LOOSE_BY_FLIPS: usize = 5;
/// A model's result that is this far off is no match, whatever the reason.
pub const GROSS_ERROR: f32 = 1.0 / 3.0;
/// A gradient under this share of the one that it was made from has cancelled, and is held against the size of that.
pub const CANCELLED_GRADIENT: f32 = 1e-4;
/// A match needs this share of each run's tensors to have been compared.
pub const ENOUGH_COVERAGE: f64 = 0.5;
/// In the error of the result over a run, a prefill counts for at most this many decode steps.
pub const MOST_ROWS_COUNTED: u32 = 32;
/// How much a softmax magnifies error is learnt from the median of at least this many layers.
pub const LAYERS_THAT_CALIBRATE: usize = 3;
/// A weight that was only cast to another type is within this many roundings.
pub const CAST_ROUNDINGS: f64 = 4.0;
/// One that was quantised in blocks is within this many.
pub const QUANTISED_WEIGHT_ROUNDINGS: f64 = 1.75;
/// Its rows may be this many larger or smaller, since a block's scale is rounded too.
pub const QUANTISED_GAIN_ROUNDINGS: f64 = 0.125;
/// A weight that is this far off, and has the same statistics, may be the same one in another order.
pub const REARRANGED_WEIGHT: f64 = 0.5;
/// An error is that of a missing adapter if this share of it lies along the adapter's effect.
pub const ALONG_AN_ADAPTER: f32 = 0.7;
/// The sums and norms of the same weights, cut up in two ways, differ by at most this, and by so many roundings of a cast.
pub const SAME_TOTALS: f64 = 1e-4;
pub const TOTALS_ROUNDINGS: f64 = 6.0;
/// Two runs train apart, and are not synced, if more than one in this many of the weights that they changed differ.
pub const DRIFTED_WEIGHTS: usize = 10;
/// A cast has flattened a router's weight if its error is this many roundings of the spread of the elements.
pub const FLATTENED_ROUNDINGS: f64 = 36.0;
/// A value has passed through a narrow type if it fits that type, and is off by this share of the type's rounding.
pub const NARROWED_SHARE: f64 = 0.25;
/// Where a kernel does not show which experts it chose, flips may move a token's logits by this much.
pub const UNSEEN_ROUTING_ERROR: f32 = 0.707;
/// However few ops were recorded, their errors together count for this many roundings.
pub const FEWEST_OUTPUT_ROUNDINGS: f32 = 32.0;
/// Another tool's statistics show only a chance part of the error upstream, so this many roundings are expected.
pub const STATISTICS_ROUNDINGS: f32 = 10.0;
/// A single head is one score times a vector. That score may cancel, so the head may be this many times further off.
pub const CANCELLING_HEAD_TAIL: f32 = 3.2;
/// A head that may be this far off may also have lost its score, and is then as good as unrelated.
pub const CANCELLED_HEAD: f32 = 0.7;
/// A softmax may magnify error this many times more than it did in the median of the earlier layers.
pub const CALIBRATION_MARGIN: f32 = 3.2;
/// After a flip, a row with this error going into attention is put down to the flip, and so is a loose bound.
pub const FLIPPED_TOKEN_ERROR: f32 = 0.156;
/// A fault that shows over several layers is put on the first that has this share of their mean effect.
pub const SHARE_OF_POOLED_EFFECT: f32 = 0.5;

// Attention that is computed again.

/// The squares of the roundings that a term of q times k may have had: those of a rope that is not fused, on each.
pub const KEY_ROUNDINGS: f32 = 4.0;
/// The same for a whole score, which an unfused kernel rounds before it is scaled and after.
pub const SCORE_ROUNDINGS: f32 = 2.0;
/// The same for a weight and for the result, which a kernel that merges parts of the keys rounds more than once.
pub const RESULT_ROUNDINGS: f32 = 2.5;
/// A key of this weight pulls the result towards its own value. The value of a lighter key is taken to be unrelated.
pub const HEAVY_KEY: f32 = 0.1;
/// How many times its expected error the typical row of attention may be off.
pub const ATTENTION_LIMIT: f32 = 1.2;
/// A single row of one head may be further off than that by this many times as much. More heads average that out.
pub const HEAD_TAIL: f32 = 3.0;
/// Attention whose rows are all this near to the result that was computed again is no doubt, however noisy it might be.
pub const EXACT_ATTENTION: f32 = 0.03;
/// Foreign keys are said to be one request's if any other source leaves this many times the squared error.
pub const LEAD_OF_A_SOURCE: f64 = 4.0;
/// A form is the golden run's if it gives that run's result within this many times the expected error.
pub const FORM_FITS: f32 = 0.9;
/// Of one request's rows in one step, at most this many are computed again.
pub const MOST_ROWS_RECOMPUTED: usize = 16;
/// And this many more of those that were only sketched.
pub const MOST_SKETCHES_RECOMPUTED: usize = 64;
/// A long text is checked at about this many keys for each token, so that time grows no faster than the dump does.
pub const KEYS_PER_TOKEN: usize = 256;
/// A request's first so many decode steps are all checked, however long its text is.
pub const FIRST_STEPS_RECOMPUTED: usize = 32;
/// A form does not hold for a row if the golden run's own result is this many times its expected error from it.
pub const FORM_FAILS: f32 = 2.4;
/// A row of healthy attention is mostly within this many roundings of the golden run's.
pub const USUAL_ATTENTION_ROUNDINGS: f32 = 32.0;
/// A healthy row of attention has about this share of its expected error.
pub const USUAL_MISFIT: f32 = 0.6;
/// A change to a form is kept if it takes this much off the logarithm of the error.
pub const LEAST_IMPROVEMENT: f32 = 0.05;
/// A target whose scale is up to this many times off is still wired as we think.
pub const SCALE_SLIP: f32 = 1.25;
/// Rounding moves no more of the whole weight to one key than this, on average.
pub const LARGEST_SHIFT: f32 = 0.5;

// Samplers. These follow from what samplers do, and were not fitted.

/// A sampler may add up its probabilities in 16 bits, and so keep this much more than its top-p.
pub const TOP_P_SLACK: f64 = 0.01;
/// A token of this probability shows in the text.
pub const LIKELY_TOKEN: f64 = 0.01;
/// A repetition penalty multiplies a logit, and so its error, by less than this.
pub const PENALTY_GAIN: f64 = 4.0;

// Alignment.

/// With a smaller share of their modules in common, the runs are of different models and no op can be blamed.
pub const RELATED_MODULES: f64 = 0.2;
/// Beyond this error, two values are not taken to be the same thing.
pub const UNRELATED_ERROR: f32 = 0.3;
/// A recipe that the module trees do not expect must fit within this many roundings,
pub const SURPRISE_ROUNDINGS: f32 = 16.0;
/// or within this many times the error of the values around it.
pub const SURPRISE_MARGIN: f32 = 5.0;
/// A value is another thing under the same name if it is this many times further off than its module's result.
pub const NAMESAKE_FACTOR: f32 = 20.0;
/// Two samples are taken to be the same if their inputs are within this share, as after a cast or a few denoising steps.
pub const SAME_SAMPLE: f32 = 0.05;
/// Two weights are taken to be the same if their extremes and their norms are within this share, as after a cast.
pub const SAME_WEIGHT: f64 = 0.004;
/// A value is a sum of others if they leave no more than this share of it unexplained.
pub const SUM_RESIDUAL: f32 = 0.02;
/// Recipes are tried on this many layers. The first have the least noise, and come before any later fault.
pub const LAYERS_TRIED: usize = 4;
/// A recipe is tried on this many rows of a value.
pub const ROWS_TRIED: usize = 12;
/// A recipe fits as well as the best one does if its error is within this many times as much.
pub const AS_GOOD_A_FIT: f32 = 2.0;
/// Layers vote for a recipe by how closely it fits. Any fit that is closer than this counts the same.
pub const EXACT_FIT: f32 = 1e-3;
/// A recipe that the pairs of ops expect gets this many times the votes.
pub const EXPECTED_VOTES: f32 = 2.0;

// Measuring.

/// The highest number that is used for "never attend".
pub const HIGHEST_MASK: f64 = -9_900.0;
/// Huge values are set aside if they stand this many times above the rest of their row. Without such a gap, the rest
/// may be what is left of large terms that cancel, and as noisy as those.
pub const HUGE_VALUE_GAP: f64 = 100.0;
/// Elements count in full up to this many times their row's mean size, and outlier channels no more than that.
pub const OUTLIER_SIZE: f64 = 2.0;
/// A row is measured against at least this share of the usual row's size, since small rows come from cancellation.
pub const SMALLEST_ROW: f32 = 0.5;
/// By chance, no bucket of a sketch holds more than this share of a row.
pub const LARGEST_BUCKET: f64 = 0.35;
/// A row of fewer elements says little about its size, its gain or its channels.
pub const SHORTEST_ROW: usize = 32;
/// An input is a buffer that was not read if it is this many times further off than what the call writes over it.
pub const UNREAD_BUFFER_FACTOR: f32 = 4.0;
/// Replicas that sum in other orders stay within this many roundings of each other.
pub const REPLICA_ROUNDINGS: f64 = 32.0;
/// Scores, and weights that are mostly zero, are looked for up to this width.
pub const MOST_OPTIONS: usize = 1024;
/// The scores are among the values beside a choice, or this many before it.
pub const SCORES_LOOK_BACK: usize = 12;
/// A sum is recognised if it has at most this many terms.
pub const MOST_TERMS: u32 = 3;
/// Huge values are set aside only if this many others are left in their row.
pub const FEWEST_BESIDE_HUGE: usize = 8;
/// Another tool works its statistics out in the tensor's own type, which blurs them by this many roundings.
pub const BLUR_OF_STATISTICS: f64 = 4.0;
/// Where another tool gives no norm, the largest element is taken to be this many times the usual one.
pub const PEAK_OVER_SIZE: f64 = 3.0;
/// Two weights have the same statistics if those are within this share: in one type, and after a cast.
pub const SAME_STATISTICS: f64 = 1e-6;
pub const SAME_STATISTICS_AFTER_CAST: f64 = 1e-2;
/// An int8 tensor that reaches this far on both sides of zero holds quantised activations, and no ids.
pub const QUANTISED_REACH: f64 = 16.0;
/// A fused product holds q, k and v head by head if their sizes are then this many times further apart.
pub const CLEARER_SECTIONS: f64 = 2.0;
