/* Instances of libstdc++'s templates stay private: the process has another libstdc++. */
{
  global: extern "C++" { opkiln::*; }; opkiln_*;
  local: *;
};
