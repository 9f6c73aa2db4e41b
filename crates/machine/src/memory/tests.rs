use super::*;
use crate::{Cancellation, SlowReply};

const MIB: usize = 1 << 20;

/// Clients may hold 100 MiB of it.
fn budget_with<const N: usize>() -> (MemoryBudget, [Account; N]) {
    let budget = MemoryBudget::new(300 * MIB);
    let accounts = std::array::from_fn(|_| budget.open(Identity::default));
    (budget, accounts)
}

#[test]
fn only_as_many_of_the_largest_are_cut_off_as_make_room_and_all_bytes_come_back() {
    let (budget, accounts) = budget_with::<4>();
    let mut charges = accounts.each_ref().map(Charge::own);
    for (charge, mebibytes) in charges.iter_mut().zip([20, 50, 29, 10]) {
        charge.set(mebibytes * MIB);
    }
    charges[3].set(15 * MIB);
    assert_eq!(accounts.each_ref().map(Account::is_cut_off), [false, true, false, false]);
    let largest = Vec::from_iter(budget.largest_clients(2).iter().map(|it| it.bytes / MIB));
    assert_eq!((largest, budget.cut_off_count()), (vec![29, 20], 1));
    drop(charges);
    assert_eq!(budget.client_bytes(), 0);
}

#[test]
fn the_largest_is_refused_where_a_smaller_one_has_it_cut_off() {
    let (budget, [large, small]) = budget_with();
    let mut greedy = Charge::own(&large).of(95 * MIB);
    assert!(!greedy.try_set(101 * MIB) && !large.is_cut_off());
    assert_eq!(budget.client_bytes(), 95 * MIB);
    assert!(Charge::own(&small).try_set(10 * MIB) && large.is_cut_off());
    assert!(!greedy.try_set(96 * MIB) && greedy.try_set(0));
}

#[test]
fn shared_bytes_count_once_and_their_holders_go_in_turn_while_a_modest_client_stays() {
    let (budget, [first, second, modest]) = budget_with();
    let _request = Charge::own(&modest).of(1000);
    let mut message = Charge::common(&budget).of(90 * MIB);
    let mut holders = Vec::from([first, second].map(|it| (Charge::share(&it).of(90 * MIB), it)));
    assert_eq!(budget.cut_off_count(), 0);
    message.set(110 * MIB);
    holders[0].0.set(91 * MIB);
    for cut_off in [1, 2] {
        assert_eq!(budget.cut_off_count(), cut_off);
        holders.retain(|(_, account)| !account.is_cut_off());
    }
    assert!(holders.is_empty() && !modest.is_cut_off());
}

#[test]
fn only_a_worker_is_refused_memory_and_it_is_then_cancelled() {
    let (budget, [account]) = budget_with();
    let cancellation = Cancellation::default();
    let reply = SlowReply::new(cancellation.clone(), || {
        let mut gathered = Gathered::default();
        let granted = (0..200).take_while(|_| gathered.add(MIB)).count();
        vec![granted as u8, is_work_refused().into()]
    });
    reply.handle().memory.charge_to(&account);
    assert!(Gathered::default().add(200 * MIB));
    assert_eq!(reply.build(), [99, 1]);
    assert!(cancellation.is_cancelled() && !is_work_refused() && !account.is_cut_off());
    assert_eq!(budget.client_bytes(), 0);
}
