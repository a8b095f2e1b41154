use crate::error::{check, number};
use crate::lower::{c_enum, Held, Lower};
use crate::{sys, Group, Queue, Result, Tensor, TensorMut};

c_enum! {
    /// Taken in rank order, so all ranks get the same bits.
    Reduction { Sum = HT_REDUCE_SUM, Max = HT_REDUCE_MAX, Min = HT_REDUCE_MIN, Product = HT_REDUCE_PRODUCT, Mean = HT_REDUCE_MEAN }
}

/// One of the transfers of [`Queue::send_receive`].
#[derive(Clone, Copy, Debug)]
pub enum Message<'s> {
    Send { tensor: Tensor<'s>, to: usize },
    Receive { tensor: TensorMut<'s>, from: usize },
}

// SAFETY, throughout: the tensors belong to this scope, and Counts has an entry a rank.

/// Collectives, on dense tensors that are taken as flat arrays. `counts` has an entry a rank, and
/// `None` is the even split, in which the first ranks may have one element more.
impl<'s> Queue<'s, '_> {
    /// `whole` gets every rank's `part`, in rank order.
    pub fn all_gather(
        &self,
        group: &Group,
        part: impl Into<Tensor<'s>>,
        whole: TensorMut<'s>,
        counts: Option<&[usize]>,
    ) -> Result {
        let (part, counts) = (part.into(), group.counts("counts", counts)?);
        check(unsafe {
            sys::ht_all_gather(group.raw(), &part.raw(), &whole.raw(), counts.raw(), self.raw())
        })
    }

    /// `part` gets this rank's place in the reduction of every rank's `whole`.
    pub fn reduce_scatter(
        &self,
        group: &Group,
        whole: impl Into<Tensor<'s>>,
        part: TensorMut<'s>,
        counts: Option<&[usize]>,
        reduction: Reduction,
    ) -> Result {
        let (whole, counts) = (whole.into(), group.counts("counts", counts)?);
        let (whole, part, how) = (whole.raw(), part.raw(), reduction as i32);
        check(unsafe {
            sys::ht_reduce_scatter(group.raw(), &whole, &part, counts.raw(), how, self.raw())
        })
    }

    pub fn all_reduce(&self, group: &Group, tensor: TensorMut<'s>, reduction: Reduction) -> Result {
        check(unsafe {
            sys::ht_all_reduce(group.raw(), &tensor.raw(), reduction as i32, self.raw())
        })
    }

    pub fn broadcast(&self, group: &Group, tensor: TensorMut<'s>, root: usize) -> Result {
        let root = number("root", root)?;
        check(unsafe { sys::ht_broadcast(group.raw(), &tensor.raw(), root, self.raw()) })
    }

    /// Sends piece r of `x` to rank r. `y` gets the pieces that arrive, in rank order.
    pub fn all_to_all(
        &self,
        group: &Group,
        x: impl Into<Tensor<'s>>,
        send_counts: Option<&[usize]>,
        y: TensorMut<'s>,
        receive_counts: Option<&[usize]>,
    ) -> Result {
        let (x, sent) = (x.into(), group.counts("send_counts", send_counts)?);
        let received = group.counts("receive_counts", receive_counts)?;
        let (x, y) = (x.raw(), y.raw());
        check(unsafe {
            sys::ht_all_to_all(group.raw(), &x, sent.raw(), &y, received.raw(), self.raw())
        })
    }

    /// Later work waits until every rank's stream has come this far.
    pub fn barrier(&self, group: &Group) -> Result {
        check(unsafe { sys::ht_barrier(group.raw(), self.raw()) })
    }

    /// Involves only the ranks that it names. A send waits for its receive, so what two ranks pass
    /// each other at once must be in one call on both.
    pub fn send_receive(&self, group: &Group, messages: &[Message<'s>]) -> Result {
        let held = &mut Held::default();
        let lower = |message: &Message<'s>| {
            let (tensor, peer, receives) = match message {
                Message::Send { tensor, to } => (tensor.lower(held), number("to", *to)?, 0),
                Message::Receive { tensor, from } => {
                    (tensor.lower(held), number("from", *from)?, 1)
                }
            };
            Ok(sys::ht_message { tensor, peer, receives })
        };
        let messages = messages.iter().map(lower).collect::<Result<Vec<_>>>()?;
        let count = number("the count of messages", messages.len())?;
        check(unsafe { sys::ht_send_receive(group.raw(), messages.as_ptr(), count, self.raw()) })
    }
}
