//! How far the output moves, in words.

use super::Explanation;
use crate::base::Number;
use crate::base::words::{counted, grouped, rounded};
use crate::judge::{Impact, ImpactUnit, Kind};

pub fn sentence(impact: &Impact) -> String {
    let estimate = if impact.estimated { ", as an estimate from summaries" } else { "" };
    if let Some(Number(psnr)) = impact.psnr {
        let figure = match psnr {
            f64::INFINITY => "none, since it is the same".into(),
            _ if psnr.is_finite() => format!("its PSNR is {psnr:.1} dB"),
            _ => "it holds NaN or infinity, or is blank".into(),
        };
        return format!("Impact on the last picture{estimate}: {figure}.");
    }
    let (Some(Number(mean)), Some(Number(worst)), Some(agreement)) =
        (impact.kl_mean, impact.kl_max, impact.top1_agreement)
    else {
        let [mean, least] = [impact.cosine_mean, impact.cosine_min].map(Option::unwrap_or_default);
        let count = counted(impact.tokens, "embedding");
        return format!(
            "Impact over {count}{estimate}: their cosine is {mean:.6} on average, and {least:.6} at worst."
        );
    };
    let (unit, best) = if impact.unit == ImpactUnit::Sample { ("sample", "class") } else { ("token", "token") };
    let count = counted(impact.tokens, unit);
    if worst == 0.0 {
        return format!("Impact over {count}{estimate}: none, since the model gives the same probabilities.");
    }
    if !worst.is_finite() {
        return format!(
            "Impact over {count}{estimate}: the KL is infinite, since a run's logits hold NaN or infinity."
        );
    }
    let agreeing = (agreement * impact.tokens as f64).round() as usize;
    let agreeing = match (agreeing, impact.tokens) {
        (0, 1) => "differs".into(),
        (1, 1) => "agrees".into(),
        (0, _) => "agrees in none of them".into(),
        _ if agreeing == impact.tokens => "agrees in all of them".into(),
        _ => format!("agrees in {} of them", grouped(agreeing as u64)),
    };
    let taken = impact.logprob_difference_mean.map(|Number(difference)| {
        format!("; the log-probability of the tokens taken moves by {} on average", rounded(difference))
    });
    format!(
        "Impact over {count}{estimate}: the KL is {} on average and {} at worst; the top {best} {agreeing}{}.",
        rounded(mean),
        rounded(worst),
        taken.unwrap_or_default()
    )
}

/// For a mean KL that is over the user's limit, where no op is at fault.
pub fn explain(impact: &Impact, limit: f64) -> Option<Explanation> {
    let (worst, mean) = (impact.worst.as_ref()?, rounded(impact.kl_mean?.0));
    let sentence = format!("no op is at fault, but the mean KL of the output is {mean}, and --max-kl allows {limit}");
    let token = worst.request.clone().zip(worst.position);
    Some(Explanation::plain(sentence, worst.place.clone(), Kind::Impact, token))
}
