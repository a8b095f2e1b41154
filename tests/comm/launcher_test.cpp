// Reading a rank's place from the variables of torchrun, Open MPI and Slurm.
#include <cstdlib>
#include <map>

#include "tests/comm/ranks.hpp"
#include "tests/support/array.hpp"

namespace ht::test {
namespace {

using Variables = std::map<std::string, std::string>;

Variables operator|(Variables base, const Variables& changes) {
  for (const auto& [name, value] : changes) base[name] = value;
  return base;
}

ht_status with(const Variables& variables, const std::function<ht_status()>& call) {
  for (const auto& [name, value] : variables) setenv(name.c_str(), value.c_str(), 1);
  const ht_status status = call();
  for (const auto& [name, value] : variables) unsetenv(name.c_str());
  return status;
}

ht_status try_to_read(const Variables& variables) {
  auto launcher = sized(ht_launcher_info{});
  return with(variables, [&] { return ht_launcher_read(&launcher); });
}

ht_launcher_info read(const Variables& variables) {
  auto launcher = sized(ht_launcher_info{});
  check(with(variables, [&] { return ht_launcher_read(&launcher); }));
  return launcher;
}

Shape place(const ht_launcher_info& it) { return {it.rank, it.size, it.local_rank, it.local_size}; }

const Variables kTorchrun{
    {"RANK", "5"},          {"WORLD_SIZE", "8"},       {"LOCAL_RANK", "1"},
    {"MASTER_ADDR", "a.b"}, {"LOCAL_WORLD_SIZE", "4"}, {"MASTER_PORT", "29500"}};
const Variables kOpenMpi{{"OMPI_COMM_WORLD_RANK", "2"},
                         {"OMPI_COMM_WORLD_SIZE", "3"},
                         {"OMPI_COMM_WORLD_LOCAL_RANK", "2"},
                         {"OMPI_COMM_WORLD_LOCAL_SIZE", "3"},
                         {"PMIX_NAMESPACE", "job1"}};
const Variables kSlurm{{"SLURM_PROCID", "9"},         {"SLURM_STEP_NUM_TASKS", "20"},
                       {"SLURM_LOCALID", "1"},        {"SLURM_STEP_TASKS_PER_NODE", "8(x2),4"},
                       {"SLURM_JOB_ID", "77"},        {"SLURM_STEP_ID", "0"},
                       {"SLURM_STEP_NUM_NODES", "3"}, {"SLURM_STEP_NODELIST", "n[007-015,020],m2"}};

TEST(Launcher, NoneGivesOneRank) {
  EXPECT_EQ(place(read({})), (Shape{0, 1, 0, 1}));
  EXPECT_EQ(read({{"SLURM_PROCID", "0"}, {"SLURM_NTASKS", "8"}}).size, 1) << "sbatch, without srun";
}

TEST(Launcher, TorchrunKeepsClearOfItsPort) {
  const ht_launcher_info found = read(kTorchrun);
  EXPECT_EQ(place(found), (Shape{5, 8, 1, 4}));
  EXPECT_STREQ(found.address, "a.b:30509");
  EXPECT_STREQ(found.name, "");
  EXPECT_STRNE(found.token, read(kTorchrun | Variables{{"TORCHELASTIC_RUN_ID", "x"}}).token);
  EXPECT_STREQ(
      read(kTorchrun | Variables{{"MASTER_ADDR", "fe::1"}, {"MASTER_PORT", "65000"}}).address,
      "[fe::1]:63991");
}

TEST(Launcher, OnOneHostOpensNoPort) {
  for (const Variables& one_host :
       {kTorchrun | Variables{{"LOCAL_WORLD_SIZE", "8"}},
        kTorchrun | Variables{{"MASTER_ADDR", "localhost"}, {"LOCAL_WORLD_SIZE", ""}}, kOpenMpi,
        kSlurm | Variables{{"SLURM_STEP_NUM_NODES", "1"}}}) {
    const ht_launcher_info found = read(one_host);
    EXPECT_STREQ(found.address, "");
    const Variables another_job{
        {"MASTER_PORT", "1"}, {"PMIX_NAMESPACE", "job2"}, {"SLURM_STEP_ID", "1"}};
    EXPECT_STRNE(found.name, read(one_host | another_job).name);
  }
}

TEST(Launcher, TheFirstOfSeveralHostsMayCallItselfLocalhost) {
  EXPECT_STREQ(read(kTorchrun | Variables{{"MASTER_ADDR", "localhost"}}).address, "0.0.0.0:30509");
}

TEST(Launcher, SlurmTakesTheFirstHost) {
  EXPECT_EQ(place(read(kSlurm)), (Shape{9, 20, 1, 8}));
  for (const auto& [list, first] : Variables{
           {"n[007-015,020],m2", "n007"}, {"m2,n[1-2]", "m2"}, {"r[1,3]n[08-9].x", "r1n08.x"}}) {
    const std::string address = read(kSlurm | Variables{{"SLURM_STEP_NODELIST", list}}).address;
    EXPECT_EQ(address.substr(0, address.find(':')), first);
  }
}

TEST(Launcher, TheInnerOneCounts) {
  EXPECT_EQ(read(kSlurm | kOpenMpi).size, 3);
  EXPECT_EQ(read(kSlurm | kOpenMpi | kTorchrun).size, 8);
  EXPECT_EQ(read(kSlurm | Variables{{"WORLD_SIZE", "20"}}).rank, 9);
}

TEST(Launcher, TakesAnAddressAndATokenAsScriptsLeaveThem) {
  const ht_launcher_info found = read({{"RANK", " 1"},
                                       {"WORLD_SIZE", "02\r"},
                                       {"LOCAL_RANK", ""},
                                       {"HALOTILE_ADDRESS", "node:5 "},
                                       {"HALOTILE_TOKEN", "secret\n"}});
  EXPECT_EQ(place(found), (Shape{1, 2, 1, 1}));
  EXPECT_STREQ(found.address, "node:5");
  EXPECT_STREQ(found.token, "secret");
}

TEST(Launcher, NamesWhatIsWrongOrMissing) {
  EXPECT_TRUE(refused(try_to_read({{"RANK", "0"}}), {"WORLD_SIZE is not set"}));
  EXPECT_TRUE(
      refused(try_to_read(kTorchrun | Variables{{"RANK", "8"}}), {"RANK is '8'", "0 to 7"}));
  EXPECT_TRUE(
      refused(try_to_read(kTorchrun | Variables{{"MASTER_PORT", "x"}}), {"MASTER_PORT is 'x'"}));
  EXPECT_TRUE(refused(try_to_read(kOpenMpi | Variables{{"OMPI_COMM_WORLD_LOCAL_SIZE", "1"}}),
                      {"MASTER_ADDR is not set", "HALOTILE_ADDRESS"}));
  EXPECT_TRUE(refused(try_to_read(kTorchrun | Variables{{"HALOTILE_TOKEN", std::string(257, 'x')}}),
                      {"HALOTILE_TOKEN is 257"}));
  EXPECT_TRUE(refused(with({{"HALOTILE_LATE_SECONDS", "30m"}}, [] { return try_to_join({}); }),
                      {"HALOTILE_LATE_SECONDS is '30m'", "seconds"}));
}

}  // namespace
}  // namespace ht::test
