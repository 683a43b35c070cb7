//! A partition leader's decisions: ISR and high watermark.
