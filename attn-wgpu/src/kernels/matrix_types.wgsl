// The operands and the sums of a cooperative product of `Element`s.

#if SIDE_IS_16
alias Left = coop_mat16x16<Element, A>;
alias Right = coop_mat16x16<Element, B>;
alias Sums = coop_mat16x16<f32, C>;
#else
alias Left = coop_mat8x8<Element, A>;
alias Right = coop_mat8x8<Element, B>;
alias Sums = coop_mat8x8<f32, C>;
#endif
