#include "core/text.h"

#include <gtest/gtest.h>

namespace tpload {

TEST(Text, PrintableKeepsLettersAndEscapesWhatDrivesATerminal) {
  EXPECT_EQ(printable("modèle 模型"), "modèle 模型");
  EXPECT_EQ(printable("a\x1b[2J\n"), "a\\x1b[2J\\x0a");
  EXPECT_EQ(printable("\xc2\x9b \xff \xe6\xa8"), "\\xc2\\x9b \\xff \\xe6\\xa8");
}

TEST(Text, NaturalOrderGoesByNumber) {
  EXPECT_TRUE(natural_less("part-2", "part-10"));
  EXPECT_FALSE(natural_less("part-10", "part-09"));
  EXPECT_NE(natural_less("part-01", "part-1"), natural_less("part-1", "part-01"));
  EXPECT_FALSE(natural_less("same", "same"));
}

}  // namespace tpload
