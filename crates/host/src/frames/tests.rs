use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::io::{AsyncWriteExt, DuplexStream};
use tokio::time::timeout;

use super::*;
use crate::Pool;

fn pipe(budget: &Arc<Budget>) -> (DuplexStream, Frames) {
    let (writer, reader) = tokio::io::duplex(32 << 20);
    let aside = Pool::new(64 << 20).account().charge();
    (writer, Frames::new(Reader::Pipe(Box::new(reader)), 16 << 20).with_budget(budget.clone(), aside))
}

async fn send(writer: &mut DuplexStream, claimed: usize, sent: usize) {
    writer.write_u32(claimed as u32).await.unwrap();
    writer.write_all(&vec![claimed as u8; sent]).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn frames_of_any_size_arrive_whole_even_beyond_the_budget() {
    let (mut writer, mut frames) = pipe(&Budget::new(1 << 20));
    let sizes = [0, 1, SMALL - 4, SMALL, 3, 9 << 20, 100_000, 100_001, TRUSTED, 5];
    for size in sizes {
        send(&mut writer, size, size).await;
    }
    let mut kept = Vec::new();
    for _ in sizes {
        kept.push(frames.next().await.unwrap().unwrap());
        frames.handled().unwrap();
    }
    assert!(kept.iter().zip(sizes).all(|(frame, size)| *frame == vec![size as u8; size]));
    send(&mut writer, 17 << 20, 0).await;
    assert_eq!(frames.next().await.unwrap_err().kind(), ErrorKind::InvalidData);
}

#[tokio::test(start_paused = true)]
async fn stalled_frames_give_way_to_one_that_is_arriving() {
    let budget = Budget::new(1 << 20);
    let [mut first, mut second, mut honest] = [(); 3].map(|()| pipe(&budget));
    send(&mut first.0, 1 << 20, 10_000).await;
    send(&mut second.0, 1 << 20, 10_000).await;
    send(&mut honest.0, 500_000, 500_000).await;
    let stall = async |mut frames: Frames| frames.next().await.unwrap_err().kind();
    let read = async { honest.1.next().await.unwrap().unwrap().len() };
    let either = async {
        tokio::select! { biased; kind = stall(first.1) => kind, kind = stall(second.1) => kind }
    };
    assert_eq!(tokio::join!(biased; either, read), (ErrorKind::TimedOut, 500_000));
}

#[tokio::test(start_paused = true)]
async fn a_newcomer_does_not_wait_for_a_whole_flood_of_stalled_frames() {
    let budget = Budget::new(1 << 20);
    let mut flood = Vec::new();
    for _ in 0..100 {
        let (mut writer, mut frames) = pipe(&budget);
        send(&mut writer, 1 << 20, 10_000).await;
        flood.push(async move { (frames.next().await.is_err(), writer) });
    }
    let (mut writer, mut frames) = pipe(&budget);
    send(&mut writer, 500_000, 500_000).await;
    let mut flood = FuturesUnordered::from_iter(flood);
    let mut closed = 0;
    let mut read = std::pin::pin!(frames.next());
    assert!(timeout(PATIENCE / 2, flood.next()).await.is_err());
    loop {
        tokio::select! {
            biased;
            frame = &mut read => break assert_eq!(frame.unwrap().unwrap().len(), 500_000),
            Some((true, _)) = flood.next() => closed += 1,
        }
    }
    assert!(closed <= 4, "{closed}");
}

#[tokio::test(start_paused = true)]
async fn a_frame_counts_until_it_is_handled_or_set_aside() {
    let budget = Budget::new(1 << 20);
    let [mut first, mut second, mut third] = [(); 3].map(|()| pipe(&budget));
    for (writer, _) in [&mut first, &mut second, &mut third] {
        send(writer, 3 << 20, 3 << 20).await;
    }
    let arrives = async |frames: &mut Frames| timeout(PATIENCE * 10, frames.next()).await.ok().map(Result::unwrap);
    let frame = arrives(&mut first.1).await.unwrap();
    assert!(arrives(&mut second.1).await.is_none());
    drop(frame);
    first.1.handled().unwrap();

    let frame = arrives(&mut second.1).await.unwrap();
    assert!(timeout(PATIENCE * 2, second.1.set_aside()).await.is_err());
    assert_eq!(second.1.budget.as_ref().unwrap().1.bytes(), 3 << 20);
    assert!(arrives(&mut third.1).await.is_some());
    drop(frame);
    second.1.handled().unwrap();
    assert!(!second.1.is_aside());
}

#[tokio::test(start_paused = true)]
async fn watching_takes_no_memory_and_loses_no_bytes() {
    let (mut writer, mut frames) = pipe(&Budget::new(1 << 20));
    send(&mut writer, 100, 100).await;
    assert!(timeout(PATIENCE * 10, frames.watch()).await.is_err());
    send(&mut writer, 3 << 20, 3 << 20).await;
    frames.watch().await.unwrap();
    assert_eq!(frames.allocated, SMALL);
    for size in [100, 3 << 20] {
        assert_eq!(frames.next().await.unwrap().unwrap(), vec![size as u8; size]);
    }
    drop(writer);
    frames.watch().await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_connection_gives_back_its_buffer_between_frames_while_another_waits() {
    let budget = Budget::new(1 << 20);
    let [mut busy, mut overdrawn, mut waiting] = [(); 3].map(|()| pipe(&budget));
    for (writer, _) in [&mut busy, &mut overdrawn, &mut waiting] {
        send(writer, 700_000, 700_000).await;
    }
    let frame = busy.1.next().await.unwrap();
    let _held = overdrawn.1.next().await.unwrap();
    let mut next = std::pin::pin!(waiting.1.next());
    assert!(timeout(PATIENCE / 4, &mut next).await.is_err());
    drop(frame);
    busy.1.handled().unwrap();
    assert!(timeout(PATIENCE / 4, next).await.is_ok());
}
